"""`Engine`, the operator's resource and the docs must list what the settings declare."""

import inspect
from pathlib import Path

import pytest

from flashover import Engine, SettingsError
from flashover.spec.kinds import Amount, Bytes, Choice, MediaCounts, Names, PerStage, Switch, Whole
from flashover.spec.naming import as_flag
from flashover.spec.settings import NodeSettings, ServerSettings, Settings, declarations
from flashover_operator.api import spec

DOCS = Path(__file__).parents[2] / "docs"
SET_BY_THE_OPERATOR = {
    "model",
    "device",
    "cache_dir",
    "prefix_cache_dir",
    "tensor_parallel_size",
    "pipeline_parallel_size",
}
SET_BY_THE_OPERATOR |= {"revision", "download_dir"}  # its jobs fetch the files


def test_the_engine_has_a_keyword_with_the_same_default_for_each_setting():
    keywords = {name: each.default for name, each in inspect.signature(Engine).parameters.items()}
    for name in "hf_overrides", "chat_template":
        del keywords[name]
    assert keywords == vars(Settings())


def test_the_resource_has_a_field_for_each_setting_and_no_others():
    served = {"served_model_name", "chat_template", "drain_timeout"}
    assert served < declarations(ServerSettings).keys()
    assert spec.Engine.model_fields.keys() == declarations(Settings).keys() - SET_BY_THE_OPERATOR | served | {
        "hf_overrides"
    }


@pytest.mark.parametrize("name", sorted(spec.Engine.model_fields.keys() & declarations(Settings).keys()))
def test_a_field_of_the_resource_has_its_setting_s_kind_and_bounds(name):
    kind, field = declarations(Settings)[name].kind, spec.Engine.model_json_schema(by_alias=False)["properties"][name]
    schema = next(each for each in field.get("anyOf", [field]) if each.get("type") != "null")
    match kind:
        case Choice():
            assert tuple(schema["enum"]) == kind.names
        case Bytes():
            assert spec.Engine.model_validate({spec.Engine.model_fields[name].alias: "6Gi"})
        case Whole():
            assert (schema["minimum"], schema["maximum"]) == (kind.least, min(kind.most, 2**31 - 1))
        case Amount():
            assert kind.settle(schema["minimum"]) and schema["maximum"] == kind.most
        case PerStage():
            assert kind.settle([schema["items"]["minimum"], schema["items"]["maximum"]])
        case Names():
            assert schema["items"]["pattern"] == f"^({kind.each.pattern})$"
        case MediaCounts():
            least = dict.fromkeys(spec.MediaCounts.model_fields, 0)
            assert kind.settle(spec.MediaCounts(**least).dump()) == least
        case _:
            assert (type(kind), schema["type"]) == (Switch, "boolean")


@pytest.mark.parametrize("group", [Settings, ServerSettings, NodeSettings])
def test_the_docs_name_each_flag(group):
    page = (DOCS / "serving.md").read_text().replace("--no-", "--")
    assert [name for name in declarations(group) if f"`{as_flag(name)}`" not in page and name != "model"] == []


@pytest.mark.parametrize("group", [Settings, ServerSettings, NodeSettings])
def test_a_value_of_the_wrong_kind_is_refused_by_name(group):
    for name in declarations(group):
        with pytest.raises(SettingsError, match=f"^{name} is .*, but must be "):
            group(**{name: 1j})


def test_values_are_stored_in_one_form(tmp_path):
    given = Settings(tmp_path, dtype="half", ple_host_memory="1Ki", stage_layers=[2, 2], cache_dir=tmp_path)
    assert given == Settings(
        str(tmp_path), dtype="float16", ple_host_memory=1024, stage_layers=(2, 2), cache_dir=str(tmp_path)
    )
