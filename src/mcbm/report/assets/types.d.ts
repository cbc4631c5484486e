// The data that report/summary.py writes, and what the views need from their surroundings.

type Content = import("preact").ComponentChildren;
type Component = import("preact").FunctionComponent<any>;
/** Left, top, right and bottom, as fractions of a photo. */
type Box = [number, number, number, number];
/** A hexadecimal digit for each cell of the model's crop, with "/" between rows. */
type Light = string;
type Params = Record<string, string | number | string[] | null | undefined>;
type Measure = "accuracy" | "balanced_accuracy";
type Scores = Record<Measure, number> & Record<`${Measure}_interval`, [number, number]>;
type Recovery = Record<"l2" | "l0" | "recovered_loss" | `recovered_${Measure}`, number>;
type Autoencoder = Record<"width" | "penalty" | "focus", number>;

/** How often people's labels of test photos say "present" where a name is cited. */
type Truth = { share: number; interval: [number, number]; photos: number };

interface Metrics extends Scores {
  baseline: (Record<Measure, number> & { label: string }) | null;
  /** The warning that says so, if a model is not clearly better than the baseline. */
  at_chance: string | null;
  names_right: Truth | null;
  main_measure: Measure;
  method: string;
  photos: number;
  black_box: Scores;
  black_box_kind: string;
  agreement: number;
  black_box_mistakes: number | null;
  mistakes_repeated: number | null;
  black_box_relies_on: Record<string, { concepts: string[]; weights: number[]; unexplained: number }>;
  named_share: number | null;
  confirmed_share: number | null;
  located_share: number | null;
  grounded: boolean;
  patterns_used: number;
  ncc: number;
  ncc_predicted_class: number;
  by_ncc: Record<string, Scores & { ncc: number }>;
  controls: Record<string, Scores & { earned: number; significant: boolean | null }>;
  concept_auc: { macro: number | null; worst_10: number | null };
  calibration_error: number;
  labelled_by: string;
  unfamiliar?: number | null;
  sae: Autoencoder & Recovery & { kept: number; dead: number; pruned: Recovery };
  per_class_recall: Record<string, number>;
  per_class_recall_interval: Record<string, number[]>;
  unsure: number | null;
  unsure_interval: number[] | null;
  accuracy_when_sure: number | null;
  accuracy_when_sure_interval: number[] | null;
  target: Target | null;
  without_target: Scores | null;
  edits: string[];
  warnings: string[];
}

interface Target {
  recall: Record<string, number>;
  accuracy: number | null;
  held_out_photos: number;
  problem: string | null;
}

/** A point is the share of the other photos that are taken for the class, and the share of its own. */
type Curve = { label: string; now: number[]; points: number[][] };

interface Group {
  photos: number;
  accuracy: number;
  accuracy_interval: number[];
  recall: Record<string, number>;
  recall_interval: Record<string, number[]>;
  photos_by_class: Record<string, number>;
  worse_in: string[];
}

interface Provenance {
  version: string;
  fitted_by_version: string | null;
  photos: number;
  photos_fingerprint: string;
  backbone_checksum: string;
  target: Target | null;
  edits: { edit: string; date: string | null; applied: boolean }[];
}

interface Concept {
  name_auc_interval: number[] | null;
  too_few: boolean;
  right_when_cited: Truth | null;
  id: string;
  name: string;
  /** Whether it counts towards the share in words. */
  named: boolean;
  confirmed: boolean;
  /** A person's ticks. With no attempt, they could not tell. */
  review: { name: string; attempts: number; hits: number; firing: number; false_hits: number; others: number } | null;
  weak: boolean;
  checked: boolean;
  /** Whether it is a pattern. */
  unnamed: boolean;
  /** Whether its map is its computation. */
  located: boolean;
  /** Whether it has a map where it is present, if only an estimate. */
  mapped: boolean;
  edited: boolean;
  region: number | null;
  class_share: number | null;
  name_score: number | null;
  name_auc: number | null;
  random_word_auc: number | null;
  evidence: "independent" | "consistency" | null;
  within_class: boolean;
  by_people: boolean;
  auc: number | null;
  /** Each class that uses it, with the weight, heaviest first. */
  classes: [string, number][];
  rules: [string, string][];
  present: number;
  absent: number;
  sharpness: number;
  /** The value above which it is present. */
  border: number;
  support: number | null;
  seen_in: string[];
  /** The addresses of like patches of training photos. */
  patches: string[];
}

interface Region {
  id: number;
  name: string | null;
  concepts: string[];
  /** The summed weights of its concepts. */
  use: number;
  /** The other regions that have its name. */
  joined: number[];
  examples: [number, Light][];
}

interface Experiment {
  kind: "pasted" | "covered";
  before: string;
  after: string;
  box: Box;
  probability_before: number;
  probability_after: number;
}

interface Shortcut {
  id: string;
  label: string;
  effect: number;
  black_box_effect: number | null;
  /** Whether chance cannot account for the effect. Null in older findings. */
  significant: boolean | null;
  pasted: number;
  covered: number;
  foreign: string[];
  share: number;
  share_elsewhere: number;
  removed: boolean;
  /** Whether the evidence for a removal is firm. */
  suspect: boolean;
  /** The test accuracy that its removal would cost, if that was tried. */
  cost: number | null;
  effect_before: number | null;
  photos: { id: number; box: Box }[];
  examples?: Experiment[];
}

interface Slice {
  description: string;
  concepts: string[];
  count: number;
  accuracy: number;
  interval: [number, number];
  rest_accuracy: number;
  p_value: number;
  photos: number[];
}

interface Findings {
  shortcuts: Shortcut[];
  slices: Slice[];
  doubtful_labels: { id: number; label: string; suggested: string; probability: number }[];
  duplicates: { photos: number[]; labels: string[]; splits: string[]; similarity: number }[];
  totals: { doubtful_labels: number; duplicates: number };
  warnings: string[];
  outdated: boolean;
}

interface Discovery {
  edges: number[];
  kept: number[];
  pruned: number[];
  cutoff: number;
  curve: Record<"cutoff" | "latents" | "recovered_loss" | "recovered_accuracy", number>[];
  trials: (Autoencoder & { quality: Recovery })[];
}

interface Run {
  name: string | null;
  counts: Record<Photo["split"], number>;
  /** The shares of a square photo's width and height that the model sees. If `squeezed`, of any photo's. */
  crop: { size: [number, number]; squeezed: boolean };
  metrics: Metrics;
  settings: { domain: string | null; [name: string]: unknown };
  /** The sentence that says so, if the maps are estimates. */
  estimated: string | null;
  classes: string[];
  concepts: Concept[];
  regions: Region[];
  head: {
    weights: [number, number][][];
    bias: number[];
    /** The part of each bias that is for the target; empty without one. */
    shift: number[];
    temperature: number;
    normal: number | null;
    leastLead: number;
  };
  curves: Curve[];
  groups: [string, [string, Group][]][];
  record: Provenance | null;
  /** A true class, a predicted class and the number of such test photos, commonest first. */
  confusions: [number, number, number][];
  discovery: Discovery | null;
  findings: Findings | null;
  /** The main measure after no edit, after one, and so on. */
  accuracies: (number | null)[];
}

interface Photo {
  /** Its row in the data set; -1 for a new photo. */
  id: number;
  name: string;
  split: "train" | "val" | "test";
  label: number | null;
  blackBox: number | null;
  excluded: boolean;
  predicted?: number;
  probability?: number;
  unfamiliar?: boolean | null;
  /** The address of a small copy; null if the photo is gone. */
  picture: string | null;
  /** The address of a larger one. */
  large?: string;
  /** Whether the picture shows only the model's crop. */
  cropped?: boolean;
}

interface Explained extends Photo {
  /** By concept name; null if they are not known. */
  values: [string, number][] | null;
}

interface Query {
  ids?: number[];
  split?: string;
  show?: string;
  label?: number;
  predicted?: number;
  text?: string;
  /** Rank the photos by this concept's value. */
  concept?: string;
  lowest?: boolean;
  /** Keep the photos in which this region is in sight. */
  region?: number;
  start?: number;
  count?: number;
}

/** The concepts to map, or else a region. */
type Subject = { concepts?: string[]; region?: number };

/** Where the views get photos: from the report's own data, or from the workbench's server. */
interface Source {
  /** Whether it has every photo, and not only a choice. */
  complete: boolean;
  photos(query: Query): Promise<{ total: number; photos: Photo[] }>;
  photo(id: number): Promise<Explained | null>;
  /** By photo id: a map for each concept of the subject, or one for its region. */
  maps(ids: number[], subject: Subject): Promise<Record<number, (Light | null)[]>>;
}

interface Surroundings {
  run: Run;
  source: Source;
  /** The controls that the workbench puts into the views, by the name of their `Slot`. */
  tools: Record<string, Component>;
}
