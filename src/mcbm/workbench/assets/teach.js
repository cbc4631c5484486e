// Teaching a concept from pages of photos, and what it has learned so far.

import { useEffect, useLayoutEffect, useRef, useState } from "preact/hooks";
import { here, link, param, replace } from "report/address.js";
import { between, counted, fixed } from "report/format.js";
import { ConceptLink, RegionLink } from "report/names.js";
import { Tile } from "report/pictures.js";
import { Badge, Card, Figure, Heading, html, Loading, Note, Table, useAround, useLoad } from "report/ui.js";
import { TextForm } from "workbench/forms.js";
import { useLive } from "workbench/live.js";
import { Questions } from "workbench/questions.js";
import { OnlyChecked } from "workbench/review.js";
import { request, source, withPictures } from "workbench/server.js";
import { NAME_LIMIT } from "workbench/tools.js";

const PAGE = 15;

/**
 * The concept as the answers so far make it, with maps of some photos. One request runs at a time.
 * What is `given` on this page outranks the server's word, until that has it too.
 * @param {string} name @param {number[]} ids @param {Map<number, {present: Verdict, point?: Point}>} given
 */
function useLesson(name, ids, given) {
  const { outbox, run, status } = useLive();
  const [state, setState] = useState(/** @type {{lesson?: Lesson, error?: string}} */ ({}));
  const refresh = useRef(() => {});
  const id = useRef(""); // It outlasts a rename.
  useEffect(() => {
    const flags = { open: true, running: false, stale: false };
    const load = async () => {
      flags.stale = true;
      if (flags.running) return;
      flags.running = true;
      while (flags.open && flags.stale) {
        flags.stale = false;
        const stored = outbox.waiting.length ? [] : [...given];
        const loaded = await request("lesson", { name, concept_id: id.current, ids }).then(
          (lesson) => {
            id.current = lesson.id;
            if (flags.open) for (const [photo, answer] of stored) if (given.get(photo) === answer) given.delete(photo);
            return { lesson, error: "" };
          },
          (error) => ({ error: error.message }),
        );
        if (flags.open) setState((old) => ({ ...old, ...loaded }));
      }
      flags.running = false;
    };
    refresh.current = load;
    outbox.addEventListener("sent", load);
    return () => {
      flags.open = false;
      outbox.removeEventListener("sent", load);
    };
  }, [name, String(ids)]);
  useEffect(() => void refresh.current(), [String(ids), run, status.entries]);
  return state;
}

/** @param {{lesson: Lesson, answers: Map<number, Verdict>}} props */
function Quality({ lesson: { name, named, advice, quality, region, highest, maps }, answers }) {
  const { status, submit, outbox } = useLive();
  const [yes, no] = [true, false].map((verdict) => [...answers.values()].filter((answer) => answer === verdict).length);
  const updating = status.jobs.some((job) => !job.result && job.order.action === "learn");
  const pages = Array.from({ length: Math.ceil(answers.size / PAGE) }, (_, i) =>
    [...answers.keys()].slice(i * PAGE, (i + 1) * PAGE),
  );
  return html`
    <${Card} title="What it has learned" kind="quality">
      <div class="figures">
        <${Figure} label="Answers" value=${answers.size}>${yes} yes, ${no} no<//>
        <${Figure} label="ROC-AUC" value=${fixed(quality?.auc)}>${between(quality?.auc_interval)}<br />${quality?.within_class_auc == null ? "Chance is 0.5" : `Within a class: ${fixed(quality.within_class_auc)}${between(quality.within_class_auc_interval)}`}<//>
      </div>
      <p class="advice">${yes && no ? advice : "It needs both a yes and a no."}</p>
      ${yes > 0 && no > 0 && html`<${Note}>${named ? "Your answers confirm the name, so it counts as named." : quality?.too_few ? "There are too few answers to tell." : "Your answers do not confirm the name."}<//>`}
      ${
        highest.length > 0 &&
        html`
        <h3>Now highest on these${region && html`, in <${RegionLink} id=${region} />`}</h3>
        <div class="strip" style=${{ "--count": 3 }}>${highest.map((photo) => html`<${Tile} bare key=${photo.id} photo=${withPictures(photo)} map=${maps[photo.id]} />`)}</div>`
      }
      ${outbox.refusal && html`<p class="problem" role="alert">An answer was refused: ${outbox.refusal}</p>`}
      ${outbox.obstacle && html`<p class="problem" role="alert">This browser keeps ${counted(outbox.waiting.length, "answer")}, and tries again. ${outbox.obstacle}</p>`}
      ${
        status.unlearned > 0 &&
        html`
        <p><button type="button" aria-disabled=${updating} onClick=${() => updating || submit({ action: "learn" })}>Update the model</button></p>
        <${Note}>The model lacks ${counted(status.unlearned, "saved answer")}, and catches up by itself when you pause.<//>`
      }
      ${
        pages.length > 0 &&
        html`
        <p class="chips"><span class="note">Review your answers:</span>${pages.map((ids, i) => html`<a class="chip" href=${link("teach", { name, photos: ids.join(".") })}>page ${i + 1}</a>`)}</p>`
      }
    <//>`;
}

/** The address holds the page's photos, so a reload and the back button bring them back. @param {{name: string}} props */
function Teaching({ name }) {
  const { outbox, run } = useLive();
  const ids = param("photos")
    .split(".")
    .filter((id) => /^\d+$/.test(id))
    .slice(0, 4 * PAGE)
    .map(Number);
  const [[lit, setLit], [large, setLarge], [again, setAgain]] = [useState(false), useState(false), useState(false)];
  const [given] = useState(/** @type {Map<number, {present: Verdict, point?: Point}>} */ (new Map()));
  const { lesson, error } = useLesson(name, lit ? ids : [], given);
  useLayoutEffect(() => setAgain(false), [lesson?.dropped]);
  const photos = useLoad(() => source.photos({ ids, count: ids.length }), ids).value?.photos;
  const [[asking, setAsking], [, redraw]] = [useState(""), useState(0)];
  // After a rename, the address follows, so that a reload finds the same concept.
  const renamed = run.concepts.find((concept) => concept.id === lesson?.id && concept.name !== name)?.name;
  useLayoutEffect(() => void (renamed && replace(here({ name: renamed }))), [renamed]);
  const answers = new Map(lesson?.answers);
  const points = { ...lesson?.points };
  for (const [photo, { present, point }] of given) {
    answers.set(photo, present);
    if (point || !present) points[photo] = point;
  }

  /** @param {(target: string) => void} go */
  async function ask(go) {
    setAsking("Choosing photos…");
    try {
      await outbox.send();
      const next = await request("questions", { name, concept_id: lesson?.id, ids });
      if (param("name") === name && next.length) go(link("teach", { name, photos: next.join(".") }));
      setAsking(next.length ? "" : "Every training photo has an answer.");
    } catch (problem) {
      setAsking(/** @type {Error} */ (problem).message);
    }
  }
  useEffect(() => void (ids.length ? setAsking("") : ask(replace)), [ids.length, run]);

  /** @param {Photo} photo @param {Verdict} present @param {Point} [point] */
  const onAnswer = (photo, present, point) => {
    given.set(photo.id, { present, point });
    answers.set(photo.id, present);
    outbox.add({
      concept: lesson?.name ?? name,
      concept_id: lesson?.id,
      digest: photo.digest ?? "",
      present,
      point,
      page: ids.slice(0, 4).join("_"),
      again,
    });
    redraw((count) => count + 1);
  };
  const onNext = async () => {
    const before = location.hash;
    await ask((target) => {
      location.assign(target);
      scrollTo(0, 0);
    });
    return location.hash !== before;
  };
  if (!lesson)
    return html`<${Heading} title="Teach “${name}”"><a href="#teach">Choose another concept</a><//><${Loading} error=${error} />`;
  if (lesson.dropped && !again) {
    return html`
      <${Heading} title=${html`${lesson.name} <${Badge} kind="weak">dropped<//>`}>It is no longer in the model. Its ${counted(answers.size, "answer")} ${answers.size === 1 ? "is" : "are"} kept.<//>
      <div class="actions"><button type="button" onClick=${() => setAgain(true)}>Teach it again</button><a href="#history">See the history</a></div>`;
  }
  return html`
    <${Heading} title=${html`Does the photo show “<${ConceptLink} name=${lesson.name} marked=${false} />”?`}>
      <span class="keys"><kbd>Y</kbd> yes, <kbd>N</kbd> no, <kbd>C</kbd> cannot tell, arrows move, <kbd>Space</kbd> enlarges. </span>${lesson.can_point && "To show where it is, enlarge a photo and click on it. "}Each answer is saved at once.
    <//>
    <div class="teaching">
      <div>
        ${photos?.length ? html`<${Questions} key=${String(ids)} photos=${photos} answers=${answers} points=${lesson.can_point ? points : null} maps=${lesson.maps} lit=${lit} setLit=${setLit} large=${large} setLarge=${setLarge} onAnswer=${onAnswer} onNext=${onNext} />` : null}
        <p class="note" role="status">${asking}</p>
      </div>
      <${Quality} lesson=${lesson} answers=${answers} />
    </div>`;
}

export function Teach() {
  const [{ run }, { status }, name] = [useAround(), useLive(), param("name")];
  if (name) return html`<${Teaching} key=${name} name=${name} />`;
  const rows = status.taught.map(([taught, count]) => [
    html`<${ConceptLink} name=${taught} /> ${status.dropped.includes(taught) && html`<${Badge} kind="weak">dropped<//>`}`,
    count,
    html`<a href=${link("teach", { name: taught })} aria-label="Teach more: ${taught}">Teach more</a>`,
  ]);
  return html`
    <${Heading} title="Teach">Say of some photos whether they show a concept. About 30 to 60 answers make a new one, or correct one that the model has.<//>
    <${Card} title="What do you look for in these photos?">
      <${TextForm} label="The concept's name" action="Start" list="concepts" limit=${NAME_LIMIT} onSubmit=${(/** @type {string} */ text) => location.assign(link("teach", { name: text }))} />
      <datalist id="concepts">${run.concepts.filter((concept) => !concept.unnamed).map((concept) => html`<option value=${concept.name} />`)}</datalist>
      <${Note}>Name something that is seen, and not a class.${run.regions.length > 0 && " If the name holds a region's name, the concept reads only that region."}<//>
    <//>
    ${rows.length > 0 && html`<${Card} title="Taught so far"><${Table} header=${["Concept", "Answers", ""]} rows=${rows} /><//>`}
    <${OnlyChecked} />`;
}
