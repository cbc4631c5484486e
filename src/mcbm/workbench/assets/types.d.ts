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
  region?: number;
  photo?: number;
  digest?: string;
  last?: string;
  folder?: string;
}

interface Job {
  id: number;
  title: string;
  order: Required<Order>;
  result: {
    error?: string;
    /** The key of the last edit, once the job was done. */
    edit?: string;
    before?: number;
    after?: number;
    warnings?: string[];
    shortcuts?: { id: string; effect_before: number; effect: number }[];
  } | null;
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
  last: { text: string; key: string } | null;
  /** The edit that a redo brings back. */
  undone: { text: string; key: string } | null;
  taught: [string, number][];
}

/** Null is "cannot tell". */
type Verdict = boolean | null;

interface Answer {
  concept: string;
  concept_id?: string;
  digest: string;
  present: Verdict;
  page: string;
}

interface Lesson {
  id: string;
  named: boolean;
  name: string;
  answers: [number, Verdict][];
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
