"""Fields of other servers and protocols. One that would change the answer is obeyed or refused, never passed over."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from flashover.server.errors import ApiError

Json = dict[str, Any]
Unsupported = Mapping[str, tuple[tuple[Any, ...], str]]  # the values that change nothing, and what to do instead

_WRAPPERS = ("extra_body", "options", "nvext", "sampling_params")  # objects whose fields count as the body's own
_LENGTHS = (
    "max_tokens",
    "max_output_tokens",
    "max_completion_tokens",
    "max_new_tokens",
    "max_tokens_to_sample",
    "n_predict",
    "num_predict",
)
_BUDGETS = (
    "thinking_token_budget",
    "thinking_budget",
    "thinking_budget_tokens",
    "reasoning_budget",
    "max_thinking_tokens",
)
# A route takes each of these as the first of its group that the route has.
_SYNONYMS = (
    _LENGTHS,
    ("stop", "stop_sequences", "stopping_strings"),
    ("repetition_penalty", "repeat_penalty", "rep_pen"),
    ("seed", "random_seed", "sampling_seed"),
    ("n", "n_cmpl", "num_return_sequences"),
    ("guided_json", "json_schema"),
    ("guided_regex", "regex", "regex_pattern"),
    ("guided_grammar", "grammar", "grammar_string", "ebnf"),
    ("min_tokens", "min_new_tokens"),
    _BUDGETS,
    ("cache_salt", "extra_key"),
    ("chat_template_kwargs", "chat_template_args", "template_vars"),
)

_SAMPLERS = "Use temperature, top_k, top_p, min_p and the penalties."
_REFUSED: Unsupported = {
    "structural_tag": (("",), "Use a JSON schema, a regular expression or a grammar."),
    "allowed_token_ids": ((), "Use logit_bias."),
    "banned_strings banned_tokens logits_processors custom_logit_processor": (([], ""), "Use bad_words or logit_bias."),
    "functions": (([],), "Use tools."),
    "function_call": (("none",), "Use tools."),
    "modalities": ((["text"],), "This server writes only text."),
    "audio": ((), "This server writes only text."),
    "web_search_options": ((), "Offer the search as a tool."),
    "enable_search mcp_servers": ((False, []), "Offer it as a tool."),
    "suffix": (("",), "Put the suffix in the prompt, with the model's own markers."),
    "best_of num_beams": ((1,), "Use n, and choose among the answers."),
    "use_beam_search": ((False,), "Use n, and choose among the answers."),
    "n": ((1,), "Use /v1/chat/completions."),
    "logprobs top_logprobs n_probs logprob_token_ids": ((0,), "Use logprobs on /v1/chat/completions."),
    "min_length": ((0,), "Use min_tokens, which leaves the prompt out."),
    "prompt_logprobs": ((), "Use /v1/completions or /v1/chat/completions."),
    "prompt_embeds input_ids": ((), "Send text, or token ids as the prompt of /v1/completions."),
    "system system_prompt instructions documents": (("", []), "Put it in the messages or the prompt."),
    "include_stop_str_in_output no_stop_trim": ((False,), "Leave it out."),
    "stop_regex repetition_detection": (("", []), "Use stop or max_tokens."),
    "return_tokens_as_token_ids": ((False,), "Use return_token_ids."),
    "include_reasoning separate_reasoning": (
        (True,),
        'Pass over the reasoning fields, or set reasoning_effort to "none".',
    ),
    "reasoning_format": (("auto", "deepseek", "parsed"), "Thinking always comes in a field of its own."),
    "chat_template": ((), "Restart the server with --chat-template."),
    "lora lora_path": (([],), "Merge the adapter into the checkpoint."),
    "typical_p typical tfs_z tfs": ((1,), _SAMPLERS),
    "top_n_sigma": ((-1, 0), _SAMPLERS),
    "top_a mirostat mirostat_mode dynatemp_range smoothing_factor xtc_probability dry_multiplier": ((0,), _SAMPLERS),
    "no_repeat_ngram_size epsilon_cutoff eta_cutoff penalty_alpha": ((0,), _SAMPLERS),
}
UNSUPPORTED: Unsupported = {name: rule for names, rule in _REFUSED.items() for name in names.split()}


def respell(given: Json, known: Collection[str]) -> Json:
    """Return a body in the spellings of a route that has the `known` fields."""
    fields = dict(given)
    for wrapper in _WRAPPERS:
        if isinstance(inner := fields.pop(wrapper, None), dict):
            for name, value in inner.items():
                _put(fields, name, value, f"{wrapper}.{name}")
    for group in _SYNONYMS:
        target = next((name for name in group if name in known), group[0])
        for name in group:
            if name not in known and name != target and (value := fields.get(name)) is not None:
                unlimited = group is _LENGTHS and value in (-1, -2)  # as in llama.cpp and Ollama
                _put(fields, target, None if unlimited else value, name)
    for name in "thinking", "reasoning":
        if isinstance(asked := fields.get(name), dict) and asked.get("type") != "disabled":
            _put(fields, "thinking_token_budget", asked.get("budget_tokens", asked.get("max_tokens")), name)
    if fields.get("do_sample") is False:
        fields["temperature"] = 0
    if (form := fields.get("format")) == "json" or isinstance(form, dict):  # Ollama's
        _put(fields, "guided_json", {"type": "object"} if form == "json" else form, "format")
    if "text" not in known and isinstance(text := fields.get("text"), dict):
        _put(fields, "response_format", text.get("format"), "text.format")
    if "output_config" not in known and isinstance(config := fields.get("output_config"), dict):
        _put(fields, "response_format", config.get("format"), "output_config.format")
        _put(fields, "reasoning_effort", config.get("effort"), "output_config.effort")
    if "chat_template_kwargs" in known and isinstance(variables := fields.get("chat_template_kwargs") or {}, dict):
        for name, value, source in list(_thinking(fields, known)):
            _put(variables, name, value, source)
            fields["chat_template_kwargs"] = variables
    return fields


def effort_of(budget: int) -> str:
    """The level at which the model is likeliest to finish its thinking within the budget."""
    return "low" if budget <= 2048 else "medium" if budget <= 16384 else "high"


def _put(fields: Json, name: str, value: object, source: str) -> None:
    if fields.get(name) is None:
        fields[name] = value
    elif value is not None and fields[name] != value:
        raise ApiError(400, f"{source[:200]} and {name[:200]} disagree. Send one of them.", param=source[:200])


def _thinking(fields: Json, known: Collection[str]) -> Iterator[tuple[str, object, str]]:
    """Yield the template's variables that the body sets, each with its value and the field that set it."""
    for name in "enable_thinking", "preserve_thinking", "reasoning_effort":
        if name not in known and fields.get(name) is not None:
            yield name, fields[name], name
    for name in "think", "thinking", "reasoning":
        if name in known or (value := fields.get(name)) is None:
            continue
        if isinstance(value, bool | str):
            yield "enable_thinking" if isinstance(value, bool) else "reasoning_effort", value, name
            continue
        if not isinstance(value, dict) or value.get("exclude"):
            remedy = "Pass over the reasoning fields, or use reasoning_effort."
            raise ApiError(400, f"This server does not support {name} as given. {remedy}", param=name)
        if (enabled := value["type"] != "disabled" if "type" in value else value.get("enabled")) is not None:
            yield "enable_thinking", enabled, name
        budget = value.get("budget_tokens", value.get("max_tokens"))
        if value.get("effort") is not None:
            yield "reasoning_effort", value["effort"], name
        elif isinstance(budget, int) and fields.get("reasoning_effort") is None:
            yield "reasoning_effort", effort_of(budget), name
