"""The network: its image trunks, its table branch and how the two are joined."""

from typing import Annotated, Any, Literal, get_args

from msgspec import Meta, field

from fedad.config.section import Count, Positive, Section, Share

Stage = Literal["stem", "stage1", "stage2", "stage3", "stage4"]
STAGES: tuple[Stage, ...] = get_args(Stage)


class TableBranch(Section, frozen=True):
    pieces: Annotated[int, Meta(ge=1, le=100)]
    hidden: tuple[Count, ...]
    batch_norm: bool
    dropout: Share
    clip: Positive | None


class Backbone(Section, frozen=True):
    name: str
    networks: tuple[str, ...]
    weights: str
    freeze: Literal["auto", "none"] | Stage
    pool: Annotated[tuple[Stage, ...], Meta(min_length=1)]
    both_polarities: bool
    standardize: bool
    dropout: Share
    reads_table: bool
    table: TableBranch
    fusion: Literal["concat", "sum"]
    embedding: Count

    # The user's own network: the import path of its factory, and that factory's arguments.
    target: str | None = field(default=None, name="_target_")
    args: dict[str, Any] = field(default_factory=dict)

    @property
    def frozen(self) -> tuple[Stage, ...]:
        """The stages that never change. Random weights are frozen only on request."""
        last = self.freeze
        if last == "auto":
            last = "none" if self.weights == "none" else "stem"
        return () if last == "none" else STAGES[: STAGES.index(last) + 1]
