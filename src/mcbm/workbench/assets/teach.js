// Teaching a concept from pages of photos, by mouse or by keys.

import { useEffect, useLayoutEffect, useRef, useState } from "preact/hooks";
import { here, link, param, replace } from "report/address.js";
import { between, counted, fixed } from "report/format.js";
import { ConceptLink, RegionLink } from "report/names.js";
import { arrowKeys, Picture, Tile } from "report/pictures.js";
import { Badge, Card, Figure, Heading, html, Loading, Note, Table, useAround, useLoad } from "report/ui.js";
import { TextForm } from "workbench/forms.js";
import { useLive } from "workbench/live.js";
import { request, source, withPictures } from "workbench/server.js";
import { NAME_LIMIT, Steps } from "workbench/tools.js";

const PAGE = 15;
/** @type {{verdict: Verdict, label: string, text: string, keys: string[]}[]} */
const CHOICES = [
  { verdict: true, label: "Yes", text: "Yes", keys: ["y", "1"] },
  { verdict: false, label: "No", text: "No", keys: ["n", "2"] },
  { verdict: null, label: "Cannot tell", text: "?", keys: ["c", "?", "3"] },
];

/** The concept as the answers so far make it, with maps of some photos. One request runs at a time. @param {string} name @param {number[]} ids */
function useLesson(name, ids) {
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
        const found = await request("lesson", { name, concept_id: id.current, ids }).then(
          (lesson) => {
            id.current = lesson.id;
            return { lesson, error: "" };
          },
          (error) => ({ error: error.message }),
        );
        if (flags.open) setState((old) => ({ ...old, ...found }));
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
  useEffect(() => void refresh.current(), [String(ids), run, status.last?.key]);
  return state;
}

/** @param {{lesson: Lesson, answers: Map<number, Verdict>}} props */
function Quality({ lesson: { name, named, quality, region, highest, maps }, answers }) {
  const { status, submit, outbox } = useLive();
  const [yes, no] = [true, false].map((verdict) => [...answers.values()].filter((own) => own === verdict).length);
  const updating = status.jobs.some((job) => !job.result && job.order.action === "learn");
  const advice = !(yes && no)
    ? "It needs both a yes and a no."
    : quality?.enough
      ? "More answers no longer help."
      : "More answers would help.";
  const pages = Array.from({ length: Math.ceil(answers.size / PAGE) }, (_, i) =>
    [...answers.keys()].slice(i * PAGE, (i + 1) * PAGE),
  );
  return html`
    <${Card} title="What it has learned" kind="quality">
      <div class="figures">
        <${Figure} label="Answers" value=${answers.size}>${yes} yes, ${no} no<//>
        <${Figure} label="ROC-AUC" value=${fixed(quality?.auc)}>${between(quality?.auc_interval)} ${quality?.within_class_auc == null ? "Chance is 0.5" : `${fixed(quality.within_class_auc)}${between(quality.within_class_auc_interval)} within a class`}<//>
      </div>
      <p><${Badge} kind=${quality?.enough ? "passed" : ""}>${advice}<//></p>
      ${yes > 0 && no > 0 && html`<${Note}>${named ? "Your answers bear the name out, so it counts as named." : quality?.too_few ? "There are too few answers to tell." : "Your answers do not bear the name out."}<//>`}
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
        <${Note}>The model lacks ${counted(status.unlearned, "saved answer")}, and takes them in by itself when you pause.<//>`
      }
      ${
        pages.length > 0 &&
        html`
        <p class="chips"><span class="note">Review your answers:</span>${pages.map((ids, i) => html`<a class="chip" href=${link("teach", { name, photos: ids.join(".") })}>page ${i + 1}</a>`)}</p>`
      }
    <//>`;
}

/** @param {{photo: Photo, map?: Light | null, verdict?: Verdict, current: boolean, onAnswer: (verdict: Verdict) => void, onFocus: () => void, onEnlarge: () => void}} props */
function Question({ photo, map, verdict, current, onAnswer, onFocus, onEnlarge }) {
  const given = CHOICES.find((choice) => choice.verdict === verdict)?.label;
  return html`
    <div class="question" role="group" tabindex=${current ? 0 : -1} aria-label="${photo.name}: ${given ?? "no answer yet"}" data-id=${photo.id} data-answer=${given} onFocusIn=${onFocus}>
      <button type="button" class="enlarge" tabindex="-1" aria-label="Enlarge" onClick=${onEnlarge}><${Picture} photo=${photo} map=${map} /></button>
      <div class="choices">${CHOICES.map(
        (choice) => html`
        <button type="button" tabindex="-1" title=${choice.label} aria-label=${choice.label} aria-pressed=${choice.verdict === verdict} onClick=${() => onAnswer(choice.verdict)}>${choice.text}</button>`,
      )}
      </div>
    </div>`;
}

/**
 * `onNext` says whether it went to another page.
 * @param {{photos: Photo[], answers: Map<number, Verdict>, maps: Lesson["maps"], lit: boolean, setLit: (lit: boolean) => void, onAnswer: (photo: Photo, verdict: Verdict) => void, onNext: () => Promise<boolean>}} props
 */
function Questions({ photos, answers, maps, lit, setLit, onAnswer, onNext }) {
  const open = photos.filter((photo) => !answers.has(photo.id));
  const [large, setLarge] = useState(false);
  const leaving = useRef(false); // A key that is meant for the next page must not change this one.
  const [at, setAt] = useState(Math.max(0, photos.indexOf(open[0])));
  const [grid, dialog] = [
    useRef(/** @type {HTMLElement | null} */ (null)),
    useRef(/** @type {HTMLDialogElement | null} */ (null)),
  ];
  const cursor = useRef(at); // Keys can come faster than the page is redrawn.
  /** @param {number} i */
  const point = (i) => {
    cursor.current = i;
    setAt(i);
  };
  /** @param {number} i @param {FocusOptions} [options] */
  const focus = (i, options) => {
    point(i);
    /** @type {HTMLElement | undefined} */ (grid.current?.children[i])?.focus(options);
  };
  useLayoutEffect(() => focus(at, { preventScroll: true }), []);
  useLayoutEffect(() => {
    if (large) {
      dialog.current?.showModal();
      dialog.current?.focus();
    } else dialog.current?.close();
  }, [large]);
  /** @param {number} i @param {Verdict} verdict */
  const answer = (i, verdict, options = {}) => {
    onAnswer(photos[i], verdict);
    focus(Math.min(i + 1, photos.length - 1), options);
  };
  const next = async () => {
    if (leaving.current) return;
    leaving.current = true;
    leaving.current = await onNext();
  };
  const onClosed = () => {
    setLarge(false);
    focus(cursor.current);
  };
  const rest = () => {
    for (const photo of photos) if (!answers.has(photo.id)) onAnswer(photo, false);
  };
  /** @param {KeyboardEvent} event */
  const onKey = (event) => {
    const key = event.key.toLowerCase();
    const choice = CHOICES.find(({ keys }) => keys.includes(key));
    const onControl = /** @type {Element} */ (event.target).matches("a, button:not([tabindex='-1'])");
    /** @type {Record<string, (() => void) | false>} */
    const others = {
      r: rest,
      m: () => setLit(!lit),
      " ": !onControl && (() => setLarge(!large)),
      enter: !onControl && next,
    };
    const action = choice ? () => answer(cursor.current, choice.verdict) : others[key];
    if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    if (!event.repeat && !leaving.current) action();
  };
  useLayoutEffect(() => {
    const onOwnKey = (/** @type {KeyboardEvent} */ event) => event.target instanceof HTMLInputElement || onKey(event);
    addEventListener("keydown", onOwnKey);
    return () => removeEventListener("keydown", onOwnKey);
  });
  return html`
    <div class="card">
      <div class="questions" ref=${grid} onKeyDown=${arrowKeys(".question")}>${photos.map(
        (photo, i) => html`
        <${Question} photo=${photo} map=${lit ? maps[photo.id] : null} verdict=${answers.get(photo.id)} current=${i === at}
          onAnswer=${(/** @type {Verdict} */ verdict) => answer(i, verdict, { preventScroll: true })} onFocus=${() => large || point(i)} onEnlarge=${() => setLarge(true)} />`,
      )}
      </div>
      <div class="actions">
        <button type="button" aria-pressed=${lit} onClick=${() => setLit(!lit)}>Maps <kbd>M</kbd></button>
        <span class="note">${photos.length - open.length} of ${photos.length} answered</span>
        <button type="button" aria-disabled=${!open.length} onClick=${rest}>No to the rest <kbd>R</kbd></button>
        <button type="button" class="primary" onClick=${next}>Next page <kbd>Enter</kbd></button>
      </div>
      <dialog ref=${dialog} aria-label="The photo, enlarged" tabindex="-1" onClose=${onClosed}>
        ${
          large &&
          html`
          <${Picture} large photo=${photos[at]} map=${lit ? maps[photos[at].id] : null} />
          <div class="actions">
            <span class="note">Photo ${at + 1} of ${photos.length}</span>
            ${CHOICES.map(({ verdict, label }) => html`<button type="button" aria-pressed=${answers.get(photos[at].id) === verdict} onClick=${() => answer(at, verdict)}>${label}</button>`)}
            <button type="button" onClick=${() => setLarge(false)}>Close</button>
          </div>`
        }
      </dialog>
    </div>`;
}

/** The address holds the page's photos, so a reload and the back button bring them back. @param {{name: string}} props */
function Teaching({ name }) {
  const { outbox, status, run } = useLive();
  const ids = param("photos")
    .split(".")
    .filter((id) => /^\d+$/.test(id))
    .slice(0, 4 * PAGE)
    .map(Number);
  const [lit, setLit] = useState(false);
  const { lesson, error } = useLesson(name, lit ? ids : []);
  const photos = useLoad(() => source.photos({ ids, count: ids.length }), ids).value?.photos;
  const [[asking, setAsking], [, redraw]] = [useState(""), useState(0)];
  // What was given here outranks the server's last word, until an undo.
  const given = useRef(/** @type {Map<number, Verdict>} */ (new Map()));
  const undone = status.jobs.findLast((job) => job.result && ["undo", "redo"].includes(job.order.action))?.id;
  useLayoutEffect(() => given.current.clear(), [undone]);
  // After a rename, the address follows, so that a reload finds the same concept.
  const renamed = run.concepts.find((own) => own.id === lesson?.id && own.name !== name)?.name;
  useLayoutEffect(() => void (renamed && replace(here({ name: renamed }))), [renamed]);
  const answers = new Map([...(lesson?.answers ?? []), ...given.current]);

  /** @param {(target: string) => void} go */
  async function ask(go) {
    setAsking("Choosing photos…");
    try {
      await outbox.send();
      const next = await request("questions", { name, concept_id: lesson?.id });
      if (param("name") === name && next.length) go(link("teach", { name, photos: next.join(".") }));
      setAsking(next.length ? "" : "Every training photo has an answer.");
    } catch (problem) {
      setAsking(/** @type {Error} */ (problem).message);
    }
  }
  useEffect(() => void (ids.length || ask(replace)), [ids.length, run]);

  /** @param {Photo} photo @param {Verdict} present */
  const onAnswer = (photo, present) => {
    given.current.set(photo.id, present);
    answers.set(photo.id, present);
    outbox.add({
      concept: lesson?.name ?? name,
      concept_id: lesson?.id,
      digest: photo.digest ?? "",
      present,
      page: ids.slice(0, 4).join("_"),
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
  return html`
    <${Heading} title=${html`Does the photo show “<${ConceptLink} name=${lesson.name} marked=${false} />”?`}>
      <span class="keys"><kbd>Y</kbd> yes, <kbd>N</kbd> no, <kbd>C</kbd> cannot tell, arrows move, <kbd>Space</kbd> enlarges. </span>Each answer is saved at once.
    <//>
    <div class="teaching">
      <div>
        ${photos?.length ? html`<${Questions} key=${String(ids)} photos=${photos} answers=${answers} maps=${lesson.maps} lit=${lit} setLit=${setLit} onAnswer=${onAnswer} onNext=${onNext} />` : null}
        <p class="note" role="status">${asking}</p>
      </div>
      <${Quality} lesson=${lesson} answers=${answers} />
    </div>`;
}

export function Teach() {
  const [{ run }, { status }, name] = [useAround(), useLive(), param("name")];
  if (name) return html`<${Teaching} key=${name} name=${name} />`;
  const rows = status.taught.map(([own, count]) => [
    html`<${ConceptLink} name=${own} />`,
    count,
    html`<a href=${link("teach", { name: own })} aria-label="Teach more: ${own}">Teach more</a>`,
  ]);
  return html`
    <${Heading} title="Teach">Say of some photos whether they show a concept. About 30 to 60 answers make a new one, or correct one that the model has.<//>
    <${Steps} step=${1} />
    <${Card} title="What do you look for in these photos?">
      <${TextForm} label="The concept's name" action="Start" list="concepts" limit=${NAME_LIMIT} onSubmit=${(/** @type {string} */ text) => location.assign(link("teach", { name: text }))} />
      <datalist id="concepts">${run.concepts.filter((own) => !own.unnamed).map((own) => html`<option value=${own.name} />`)}</datalist>
      <${Note}>Name something that is seen, and not a class.${run.regions.length > 0 && " If the name holds a region's name, the concept reads only that region."}<//>
    <//>
    ${rows.length > 0 && html`<${Card} title="Taught so far"><${Table} header=${["Concept", "Answers", ""]} rows=${rows} /><//>`}`;
}
