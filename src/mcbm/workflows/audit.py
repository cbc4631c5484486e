"""`mcbm audit`: an annotator against people's labels."""

from pathlib import Path
from typing import Any

from mcbm.annotators.registry import Annotators, describe
from mcbm.annotators.table import TableAnnotator
from mcbm.backbones.preprocess import Preprocess
from mcbm.config import AuditSettings
from mcbm.data.dataset import load_dataset
from mcbm.evaluation.audit import audit
from mcbm.store import migrate
from mcbm.store.files import cache_folder, data_folder
from mcbm.store.records import key
from mcbm.store.run import Folder
from mcbm.words.vocabulary import load_vocabulary


def run_audit(data: str | Path, labels: Path, settings: AuditSettings) -> dict[str, Any]:
    """Answers are kept among the user's data, so that the same audit is never paid for twice."""
    name = describe(settings.annotator)
    dataset = load_dataset(data, settings, settings.seed)
    people = TableAnnotator(labels, dataset)
    folder = Folder(data_folder() / "audits" / key(name, settings.base_url, people), "audit")
    migrate.audit_answers(cache_folder(), folder.path.parent)
    with folder.writing():
        vocabulary = load_vocabulary(settings.domain)
        annotators = Annotators(settings, settings, dataset, vocabulary, Preprocess(), folder.path)
        asking = settings.questions
        result = audit(
            annotators(name),
            people,
            asking.references,
            {asking.grid} if settings.grids_only else {1, asking.grid},
            settings.max_questions,
            settings.seed,
        )
        return {"annotator": name, **result, "usage": annotators.usage()}
