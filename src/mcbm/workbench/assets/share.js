import { useEffect, useState } from "preact/hooks";
import { counted } from "report/format.js";
import { Card, Heading, html, Loading, Note } from "report/ui.js";
import { useLive } from "workbench/live.js";
import { OrderButton } from "workbench/tools.js";

export function Share() {
  const { status, outbox, poll, submit } = useLive();
  const [fresh, setFresh] = useState(false); // The last status may be older than the last answer.
  useEffect(() => void poll().then(() => setFresh(true)), []);
  const answers = status.unlearned + outbox.waiting.length;
  const edits = status.jobs.filter((job) => !job.result && !["export", "inspect"].includes(job.order.action));
  useEffect(() => void (answers && submit({ action: "learn" })), [answers > 0]);
  if (!fresh) return html`<${Loading} />`;
  if (answers || edits.length) {
    return html`
      <${Heading} title="Share">The files come once the model has taken in ${answers ? `your last ${counted(answers, "answer")}` : "the edits that are waiting"}.<//>
      ${!edits.length && html`<p><${OrderButton} order=${{ action: "learn" }}>Update the model<//></p>`}`;
  }
  return html`
    <${Heading} title="Share">Both files are of the model as it is now, with all your edits.<//>
    <div class="columns">
      <${Card} title="The report">
        <p>One file with these views, which opens in any browser. It holds small copies of many photos.</p>
        <div class="actions"><a class="button primary" href="report.html" target="_blank">Open the report</a><a class="button" href="report.html" download="report.html">Save it</a></div>
      <//>
      <${Card} title="The model">
        <p>One ONNX file, from which <code>mcbm-runtime</code> predicts and explains without PyTorch.</p>
        <div class="actions">
          ${status.exported ? html`<a class="button primary" href="model.onnx" download="model.onnx">Save model.onnx</a>` : html`<${OrderButton} kind="primary" order=${{ action: "export" }}>Export it<//>`}
        </div>
        <${Note}>The same as <code>mcbm export RUN --onnx model.onnx</code><//>
      <//>
    </div>`;
}
