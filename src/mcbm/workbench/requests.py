"""What the page may ask for. Photos are named by id or by content, and never by a path."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

EntryId = Annotated[str, Field(pattern=r"^[\w-]{0,64}$")]
"""A request that comes again with the same id does nothing."""
Ids = Annotated[list[int], Field(max_length=200)]


class _Request(BaseModel):
    model_config = ConfigDict(extra="forbid")


class PhotoQuery(_Request):
    """`Query` in the report's types.d.ts."""

    ids: Ids | None = None
    split: Literal["train", "val", "test"] | None = None
    show: Literal["all", "mistakes", "disputed", "correct", "excluded"] = "all"
    label: int | None = Field(None, ge=0, lt=2**31)
    predicted: int | None = Field(None, ge=0, lt=2**31)
    text: str = ""
    concept: str | None = None
    lowest: bool = False
    region: int | None = None
    start: int = Field(0, ge=0, lt=2**31)
    count: int = Field(24, ge=0, le=200)


class MapQuery(_Request):
    ids: Ids
    concepts: list[str] = Field([], max_length=200)
    region: int | None = None


class LessonQuery(_Request):
    name: str
    concept_id: str = ""
    """Once the page knows it. It outranks the name, which may have changed since."""
    ids: Ids = []
    """The photos on the page."""


class CardQuery(_Request):
    concept_id: str


class Answer(_Request):
    id: EntryId = ""
    concept: str
    concept_id: str = ""
    digest: str
    present: bool | None
    point: tuple[float, float] | None = None
    """Where in the photo, for a yes."""
    page: str = Field(pattern=r"^\w{1,40}$")
    """Answers with one page are one edit."""
    again: bool = False
    """Whether it may bring a dropped concept back."""


class Order(_Request):
    """An edit, or other long work. Each action reads the fields that `Run`'s method takes."""

    action: Literal[
        "rename",
        "drop",
        "keep",
        "merge",
        "confirm_name",
        "reject",
        "skip",
        "rule",
        "target",
        "name_region",
        "relabel",
        "exclude",
        "include",
        "confirm",
        "remove_shortcuts",
        "undo",
        "redo",
        "learn",
        "inspect",
        "locate",
        "export",
    ]
    names: list[str] = Field(default=[""], min_length=1)
    """Concepts, or the id of a shortcut."""
    ids: list[str] = []
    """Those concepts' ids, which outrank their names."""
    id: EntryId = ""
    new: str = ""
    label: str = ""
    rule: str = ""
    recall: dict[str, float] = {}
    accuracy: float | None = None
    region: int = 0
    photo: int = -1
    digest: str = ""
    """That photo's, since another fit may give it another id."""
    last: str = ""
    """The id of the edit to undo or redo."""
    folder: str = ""
    shown: list[str] = []
    """The ids of a line-up's patches."""
    ticked: list[str] = []
