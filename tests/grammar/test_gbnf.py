"""Grammars as people write them for llama.cpp and vLLM."""

import pytest

from flashover.grammar.compiler import CompiledGrammar
from flashover.grammar.validation import InvalidSchema
from flashover.wire.grammars import Grammar
from tools.measure_schemas import TOKENIZER, allows


@pytest.mark.parametrize(
    "rules, derived, others",
    [
        ('root ::= "yes"  # or\n     | "no"', ["yes", "no"], ["", "yesno"]),
        ('\r\n  root ::=\r\n "a"\r\n rest\r\n  rest ::= | "#" "b"{ 1, 2 }', ["a", "a#bb"], ["a#", "a#bbb"]),
        (r'root ::= "caf\u00e9 \U0001F600\x41\xe9"', ["café 😀Aé"], ["cafe"]),
        (r'root ::= "\/\'\"\\\t\u0000\u007f\u0085\u2028::="', ["/'\"\\\t\0\x7f\x85\u2028::="], [""]),
        (r'root ::= [^\u0000-\u001f"\\]+', ["a é"], ["\n", '"', "\\"]),
        (r"root ::= [\u0041-\u005a\u4e00-\u9fff]", ["A", "Z", "中"], ["a"]),
        (r"root ::= [a\-z] [+*/-] [\^\]\[]", ["a+^", "--]", "z/["], ["b+^", "a,^"]),
        ("root ::= [&&~~] [+--] [[:a]", ["&,[", "~-:"], ["a+a"]),
        ('root ::= a_b a-b A-B\na_b ::= "1"\na-b ::= "2"\nA-B ::= "3"', ["123"], ["111"]),
        ('root ::= start 2nd\nstart ::= "(" root ")" | "x"\n2nd ::= .', ["xy", "(xy)z"], ["x"]),
        ('  ?start: "a" rest\n  ?rest: /[0-9]/ | "b"', ["a1", "ab"], ["a"]),
    ],
)
def test_a_grammar_derives_its_texts_and_no_others(rules, derived, others):
    def derives(text):
        return allows(CompiledGrammar(Grammar(rules=rules), TOKENIZER), TOKENIZER.tokenize_str(text))

    assert list(filter(derives, derived + others)) == derived


@pytest.mark.parametrize(
    "rules, cause",
    [
        ("root ::= my-rule", "no rule is named 'my-rule'"),
        ('answer ::= "a"', "No 'root' rule"),
        (r"root ::= [\d]", r"\\d is no escape"),
        (r'root ::= "\ud83d"', "surrogate"),
        ('root ::= "a" "', "end of input"),
    ],
)
def test_a_faulty_grammar_says_why(rules, cause):
    with pytest.raises(InvalidSchema, match=cause):
        CompiledGrammar(Grammar(rules=rules), TOKENIZER)
