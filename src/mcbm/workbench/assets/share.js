import { Card, Heading, html, Note } from "report/ui.js";
import { useLive } from "workbench/live.js";
import { OrderButton } from "workbench/tools.js";

export function Share() {
  const { exported } = useLive().status;
  return html`
    <${Heading} title="Share">Both files are of the model as it is now, with all your edits.<//>
    <div class="columns">
      <${Card} title="The report">
        <p>One file with these views, which opens in any browser. It holds small copies of many photos.</p>
        <div class="actions"><a class="button primary" href="report.html" target="_blank">Open the report</a><a class="button" href="report.html" download>Save it</a></div>
      <//>
      <${Card} title="The model">
        <p>One ONNX file, from which <code>mcbm-runtime</code> predicts and explains without PyTorch.</p>
        <div class="actions">
          ${exported ? html`<a class="button primary" href="model.onnx" download>Save model.onnx</a>` : html`<${OrderButton} kind="primary" order=${{ action: "export" }}>Export it<//>`}
        </div>
        <${Note}>The same as <code>mcbm export RUN --onnx model.onnx</code><//>
      <//>
    </div>`;
}
