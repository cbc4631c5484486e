// What the server adds to the report's data. See workbench/run.py and requests.py.

interface Photo {
  digest?: string;
}

interface Run {
  version?: string;
}

interface Order {
  action: string;
  names?: string[];
  new?: string;
  label?: string;
  rule?: string;
  recall?: Record<string, number>;
  accuracy?: number | null;
  region?: number;
  photo?: number;
  digest?: string;
  last?: string;
  folder?: string;
  ids?: string[];
  shown?: string[];
  ticked?: string[];
}

interface Job {
  id: number;
  title: string;
  order: Required<Order>;
  /** The key of the edit that it made, undid or redid. */
  step: string | null;
  /** The same for jobs that were finished together. */
  refit: string | null;
  result: {
    error?: string;
    unchanged?: boolean;
    before?: number;
    after?: number;
    words?: (number | null)[];
    confirmed?: (number | null)[];
    located?: (number | null)[];
    warnings?: string[];
    shortcuts?: { id: string; effect_before: number; effect: number }[];
  } | null;
}

interface Step {
  text: string;
  key: string;
}

interface Status {
  /** Tells this run from others that are served at the same address. */
  run: string;
  version: string;
  /** Why the photos' features could not be loaded. */
  problem: string | null;
  moved: { share: number; example: string } | null;
  step: { text: string; done: number; total: number } | null;
  jobs: Job[];
  /** How many answers are stored, but not yet in the model. */
  unlearned: number;
  /** The edit that an undo takes back. */
  last: Step | null;
  /** The edit that a redo brings back. */
  undone: Step | null;
  taught: [string, number][];
  /** Those of the taught concepts that were dropped. */
  dropped: string[];
  /** The length of the log. */
  entries: number;
  exported: boolean;
}

/** Null is "cannot tell". */
type Verdict = boolean | null;

interface Answer {
  concept: string;
  concept_id?: string;
  digest: string;
  present: Verdict;
  point?: Point;
  page: string;
  again: boolean;
}

interface Lesson {
  id: string;
  named: boolean;
  dropped: boolean;
  name: string;
  answers: [number, Verdict][];
  points: Record<number, Point | undefined>;
  can_point: boolean;
  advice: string;
  quality: {
    auc: number | null;
    auc_interval: number[] | null;
    within_class_auc: number | null;
    within_class_auc_interval: number[] | null;
    too_few: boolean;
    enough: boolean;
  } | null;
  region: number | null;
  highest: Photo[];
  maps: Record<number, Light | null>;
}

interface Upload {
  picture: string;
  values: [string, number][];
  unfamiliar: boolean | null;
  maps: [string, Light][];
}

/** x and y, as fractions of a photo. */
type Point = [number, number];

interface Patch {
  id: string;
  photo: Photo;
  box: Box;
}
