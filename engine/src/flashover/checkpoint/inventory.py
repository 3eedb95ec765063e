"""Accounts for every tensor of a checkpoint: the model claims it, it is safe to skip, or the checkpoint is refused."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal

from flashover.checkpoint.config.ngram_hash import ngram_hashes
from flashover.checkpoint.config.quantisation import Declared, parse_quantisation
from flashover.checkpoint.config.vision import parse_vision
from flashover.checkpoint.files import Files
from flashover.checkpoint.ledger import FLOATS, Ledger
from flashover.checkpoint.recognise import has_weight
from flashover.checkpoint.safetensors import Stored, read_headers
from flashover.checkpoint.stacks import Stack, claim_experts, claim_linear
from flashover.checkpoint.tables import Table, claim_embedding, claim_ple_table
from flashover.spec.census import Census
from flashover.spec.config import ModelConfig
from flashover.spec.dense import Form, form_of, settle_forms, shared_form
from flashover.spec.errors import CheckpointError
from flashover.spec.formats import ExpertFormats
from flashover.spec.shapes import EMBEDDING, HASH_CONSTANTS, HEAD, MTP, Shapes, dense_shapes, mtp_shapes, ple_table
from flashover.spec.vision import TOWER, VisionConfig, tower_shapes

_MTP = (f"{MTP}.", f"model.{MTP}.")
_TOWER = (f"{TOWER}.", f"model.{TOWER}.")
# Scales for quantised activations and keys, which stay in 16 bits here, and values that the configuration repeats.
_UNUSED = (
    *(".input_scale", ".input_global_scale", ".input_zero_point", ".activation_scale", ".output_scale"),
    *(".q_scale", ".k_scale", ".v_scale", ".k_zero_point", ".v_zero_point", ".prob_scale"),
    *(".weight_shape", ".inv_freq", ".g_idx"),
)


@dataclass(frozen=True)
class Inventory:
    """Where each weight is. Names leave out `model.` or `model.language_model.`."""

    plain: dict[str, Stored]  # norms, convolutions, biases of the decay, and the constants of PLE's hash
    linears: dict[str, Stack]  # without the head, when that is tied to the embedding
    experts: tuple[dict[str, Stack], ...]  # by layer and projection; the MTP layer, if it is whole, is the last
    tables: dict[str, Table]
    skipped: dict[str, int]  # bytes of "vision", "mtp", "further layers", "unused" and "unindexed", if any
    files: dict[str, int]  # bytes of tensors in each
    tensors: int
    mtp_fault: str
    vision: VisionConfig | None = None
    vision_fault: str = ""
    container: Literal["safetensors", "gguf"] = "safetensors"
    # The model's matrices that are not stored as such, each with the `linears` that hold it.
    made_of: dict[str, tuple[str, ...]] = field(default_factory=dict)

    def census(self, config: ModelConfig) -> Census:
        formats = tuple(
            ExpertFormats(layer["gate_proj"].layout.format, layer["down_proj"].layout.format) for layer in self.experts
        )
        return Census(
            config=config,
            experts=formats[: config.layers],
            embedding=self.tables[EMBEDDING].shape,
            ple_tables={layer: self.tables[ple_table(layer)].shape for layer in config.ple.layers},
            mtp=formats[-1] if len(formats) > config.layers else None,
            mtp_fault=self.mtp_fault,
            vision=self.vision,
            vision_fault=self.vision_fault,
            dense=settle_forms(self._forms()),
        )

    def _forms(self) -> dict[str, Form | None]:
        """The tower's matrices are unpacked as they load."""
        stored = {name: form_of(x.layout.format) for name, x in self.linears.items() if not name.startswith(_TOWER)}
        made_of = {name: sources for name, sources in self.made_of.items() if not name.startswith(_TOWER)}
        parts = {part for sources in made_of.values() for part in sources}
        forms = {name: form for name, form in stored.items() if name not in parts}
        return forms | {name: shared_form([stored[each] for each in sources]) for name, sources in made_of.items()}


def take_inventory(files: Files, raw: dict[str, Any], config: ModelConfig, cut: range, skim: bool) -> Inventory:
    """`cut` holds the layers that an override took off the end. A skimmed inventory serves only for its census."""
    declared = parse_quantisation(raw)
    tensors, sizes = read_headers(files, skim)
    ledger, count = Ledger(tensors), len(tensors)
    unindexed = sum(sizes.values()) - sum(tensor.bytes for tensor in tensors.values())
    wrapped = any(name.startswith("model.language_model.") for name in tensors)
    prefix = "model.language_model." if wrapped else "model."
    tables = {EMBEDDING: claim_embedding(ledger, prefix + EMBEDDING, config.vocabulary, config.hidden)}
    shapes = dense_shapes(config)
    if config.tied_embedding and not has_weight(ledger, "lm_head"):
        del shapes[HEAD]
    plain, linears = _claim_dense(ledger, prefix, shapes, declared)
    experts = tuple(
        claim_experts(ledger, f"{prefix}layers.{layer}.mlp.experts", config, declared, skim)
        for layer in range(config.layers)
    )
    for layer, expected in ngram_hashes(raw, config).items():
        tables[ple_table(layer)] = claim_ple_table(ledger, prefix + ple_table(layer), expected, config.ple.row_width)
    fault, own = "", {name: tensor for name, tensor in ledger.unclaimed.items() if name.startswith(_MTP)}
    if layer_name := next((name for name in own if f"{MTP}.layers." in name), None):
        # A faulty MTP layer stops only a start that would use it, so it is claimed whole or not at all.
        trial, outer = Ledger(own.copy()), layer_name.partition(MTP)[0]
        try:
            more_plain, more_linears = _claim_dense(trial, outer, mtp_shapes(config), declared)
            experts += (claim_experts(trial, f"{outer}{MTP}.layers.0.mlp.experts", config, declared, skim),)
        except CheckpointError as error:
            if skim:
                raise
            fault = str(error)
        else:
            plain, linears = plain | more_plain, linears | more_linears
            for name in own.keys() - trial.unclaimed.keys():
                del ledger.unclaimed[name]
    vision, vision_fault = _claim_tower(ledger, files, raw, config, declared, plain, linears)
    skipped = {} if skim else _skip_the_rest(ledger.unclaimed, tuple(f"{prefix}layers.{layer}." for layer in cut))
    if unindexed and not skim:
        skipped["unindexed"] = unindexed
    return Inventory(plain, linears, experts, tables, skipped, sizes, count, fault, vision, vision_fault)


def _claim_tower(
    ledger: Ledger, files: Files, raw: dict[str, Any], config: ModelConfig, declared: Declared,
    plain: dict[str, Stored], linears: dict[str, Stack],
) -> tuple[VisionConfig | None, str]:  # fmt: skip
    """Add the whole vision tower to `plain` and `linears`, or say what is wrong with it. Text is served without it."""
    own = {name: tensor for name, tensor in ledger.unclaimed.items() if name.startswith(_TOWER)}
    if not own:
        return None, ""
    trial = Ledger(own.copy())
    try:
        vision = parse_vision(raw, files)
        claimed = _claim_dense(trial, min(own).partition(TOWER)[0], tower_shapes(vision, config.hidden), declared)
    except CheckpointError as error:
        return None, str(error)
    if extra := [name for name in trial.unclaimed if not name.endswith(_UNUSED)]:
        return None, f"The tower in config.json has no place for the tensor {min(extra)}."
    plain.update(claimed[0])
    linears.update(claimed[1])
    for name in own.keys() - trial.unclaimed.keys():
        del ledger.unclaimed[name]
    return vision, ""


def _claim_dense(
    ledger: Ledger, prefix: str, shapes: Shapes, declared: Declared
) -> tuple[dict[str, Stored], dict[str, Stack]]:
    plain, linears = {}, {}
    for name, shape in shapes.items():
        stored_as = name if name == HEAD else prefix + name
        if len(shape) == 2:
            linears[name] = claim_linear(ledger, stored_as.removesuffix(".weight"), shape, declared)
        else:
            plain[name] = ledger.take(stored_as, ("I64",) if name.endswith(HASH_CONSTANTS) else FLOATS, shape)
    return plain, linears


def _skip_the_rest(unclaimed: dict[str, Stored], cut_layers: tuple[str, ...]) -> dict[str, int]:
    skipped: Counter[str] = Counter()
    unexpected = []
    for name, tensor in unclaimed.items():
        if name.startswith(_MTP):
            skipped["mtp"] += tensor.bytes
        elif name.startswith(_TOWER):
            skipped["vision"] += tensor.bytes
        elif name.startswith(cut_layers):
            skipped["further layers"] += tensor.bytes
        elif name.endswith(_UNUSED):
            skipped["unused"] += tensor.bytes
        else:
            unexpected.append(name)
    if unexpected:
        name = min(unexpected)
        others = f" and {len(unexpected) - 1:,} more" if len(unexpected) > 1 else ""
        raise CheckpointError(
            f"The model in config.json has no place for the tensor {name} (in {unclaimed[name].file}){others}, "
            "and skipping weights could change its answers. Check that config.json belongs to these weights. "
            "To serve fewer layers, lower num_hidden_layers with --hf-overrides instead of in the file."
        )
    return dict(skipped)
