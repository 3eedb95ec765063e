"""All that planning needs to know of a checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from flashover.spec.config import ModelConfig
from flashover.spec.dense import GROUP, DenseForms, Form, split_name
from flashover.spec.formats import ExpertFormats, TableShape
from flashover.spec.vision import VisionConfig


@dataclass(frozen=True)
class Census:
    config: ModelConfig
    experts: tuple[ExpertFormats, ...]  # one for each layer
    embedding: TableShape
    ple_tables: Mapping[int, TableShape]  # by layer
    mtp: ExpertFormats | None = None  # of the MTP layer, if the checkpoint has a whole one
    mtp_fault: str = ""  # what is wrong with it, if it has another
    vision: VisionConfig | None = None  # this and the next are the same for the vision tower
    vision_fault: str = ""
    dense: DenseForms = field(default_factory=dict)  # of the matrices that the checkpoint quantised

    def dense_form(self, name: str, columns: int) -> Form | None:
        """Return the form of a rank's part of a matrix. Columns that are not whole groups are held unpacked."""
        module, rest = split_name(name)
        return None if columns % GROUP else self.dense.get(module, {}).get(rest)

    def formats_of(self, layer: int) -> ExpertFormats:
        """The MTP layer counts as the one after the last."""
        return self.mtp if self.mtp and layer == self.config.layers else self.experts[layer]
