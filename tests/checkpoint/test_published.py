"""The three published checkpoints, rebuilt from the census of their tensors."""

import json
import shutil

import pytest

from flashover.checkpoint.config.text import parse_config
from flashover.checkpoint.opening import open_checkpoint, read_census
from flashover.checkpoint.summary import summarise
from flashover.spec.errors import CheckpointError
from flashover.spec.formats import DENSE, NVFP4, ExpertFormats, Format, TableShape
from tests.checkpoint.header_files import census_rows, published_entries, write_headers


@pytest.fixture
def config(published):
    return json.loads((published / "config.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, synthetic, tensors, format, table",
    [
        ("bf16", "bf16", 1_658, DENSE, "bfloat16"),
        ("fp8", "fp8", 152_089, Format("fp8", (128, 128)), "float8_e4m3fn"),
        ("nvidia_nvfp4", "nvfp4", 299_545, NVFP4, "float8_e4m3fn"),
    ],
)
def test_every_tensor_is_accounted_for(name, synthetic, tensors, format, table, published, config, tmp_path):
    config["quantization_config"] = {"quant_algo": "MIXED_PRECISION"}
    folder = write_headers(tmp_path, published_entries(published, name), config, files=131)
    shutil.copy(published / "generation_config.json", folder)
    checkpoint = open_checkpoint(folder)

    assert checkpoint.census.experts == (ExpertFormats(format, format),) * 48
    assert checkpoint.census.ple_tables == {1: TableShape(128 * 2_500_012, 160, table)}
    assert checkpoint.has_vision and checkpoint.has_mtp
    made_up = open_checkpoint(f"synthetic:{synthetic}")
    assert checkpoint.census == made_up.census == read_census(folder)
    assert checkpoint.stop_tokens == made_up.stop_tokens == {248_044, 248_046}
    assert made_up.generation.items() <= checkpoint.generation.items()

    def size(*words):
        return sum(int(row["bytes"]) for row in census_rows(published, name) if all(w in row["name"] for w in words))

    storage = summarise(checkpoint)["storage"]
    assert (storage["tensors"], storage["bytes"]) == (tensors, size())
    assert storage["loaded"]["experts"] == size("language_model", ".experts.") - size("input_scale")
    assert storage["loaded"]["ple"] == size("ngram_embedding")
    assert (storage["loaded"]["vision"], storage["loaded"]["mtp"]) == (size("visual"), size("mtp."))
    assert sum(storage["loaded"].values()) + sum(storage["skipped"].values()) == size()


def test_the_first_layers_can_be_served_alone(published, config, tmp_path):
    folder = write_headers(tmp_path, published_entries(published, "bf16"), config)
    checkpoint = open_checkpoint(folder, {"num_hidden_layers": 8})
    assert checkpoint.config.mixers == parse_config(config).mixers[:8]


def test_the_last_of_128_table_shards_is_missed(published, config, tmp_path):
    entries = published_entries(published, "bf16")
    del entries["model.language_model.layers.1.ple.ple_embedding.ngram_embedding.shard_127.weight"]
    with pytest.raises(CheckpointError, match=r"shard_127\.weight is missing"):
        open_checkpoint(write_headers(tmp_path, entries, config))
