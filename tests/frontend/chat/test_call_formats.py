"""Each format of calls, from its template through its grammar to its parser."""

import json
import logging
import re
from random import Random

import jsonschema
import numpy as np
import pytest

from kvmesh.config.checkpoint import Checkpoint
from kvmesh.config.settings import TextSettings
from kvmesh.config.settings.text import TOOL_CALL_PARSERS
from kvmesh.core.errors import InvalidRequest, StartupError
from kvmesh.core.output import Token
from kvmesh.frontend.chat.messages import Call, Chat, Message, Tool
from kvmesh.frontend.chat.output_format import encode_chat
from kvmesh.frontend.output_processor import Detokenizer
from kvmesh.frontend.parsers.formats import CALL_FORMAT_ALIASES, CALL_FORMATS
from kvmesh.frontend.parsers.response_parser import add_part
from kvmesh.frontend.structured.grammar import pack_vocabulary
from kvmesh.frontend.structured.matching import load_vocabulary
from kvmesh.frontend.structured.request import StructuredOutput
from kvmesh.frontend.text_model import TextModel
from kvmesh.models.families import describe
from tests.support import tiny
from tests.support.call_templates import ASSISTANT, END, GLM4, PHI4, STYLES, styled_model, template
from tests.support.chats import XML, text_model

SCHEMA = {
    "type": "object",
    "properties": {
        "code": {"type": "string"},
        "zip": {"type": "string", "pattern": "^[0-9]{3}$"},
        "unit": {"enum": ["c", "cm", 5]},
        "count": {"type": "integer", "minimum": 1, "maximum": 9},
        "flag": {"type": "boolean"},
        "point": {"anyOf": [{"$ref": "#/$defs/point"}, {"type": "null"}]},
        "day": {"type": "string", "format": "date"},
        "short": {"type": "string", "minLength": 1, "maxLength": 2},
    },
    "required": ["zip", "count"],
    "$defs": {"point": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2}},
}
ARGUMENTS = {"code": '  if a < b:\n\t"好"\n', "zip": "123", "unit": "cm", "count": 3, "flag": True}
CALLS = [("get", ARGUMENTS | {"point": [False]}), ("get.more", {})]
TOOLS = [Tool("get", "Gets", SCHEMA), Tool("get.more", "Gets more")]
STRICT = [Tool("get", "Gets", SCHEMA, strict=True), TOOLS[1]]
HI = Message("user", "Hi")


@pytest.fixture(params=STYLES)
def name(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["text", "special"])
def model(request, name):
    return styled_model(name, request.param)[0]


def calls_of(name):
    return CALLS if STYLES[name].several else CALLS[:1]


def said(calls=(), content="", reasoning=""):
    made = [
        Call(tool, json.dumps(arguments, ensure_ascii=False), f"abcDEF12{number}")
        for number, (tool, arguments) in enumerate(calls)
    ]
    return Message("assistant", content, reasoning=reasoning, tool_calls=made)


def written(model, message):
    """The tokens in which the template writes an assistant's message."""
    text = model.tokenizer.template.render(Chat([HI, message], add_generation_prompt=False))
    return model.tokenizer.encode(text.partition(ASSISTANT)[2].removesuffix(END), False)


def parsed(model, output_format, ids):
    detokenizer = Detokenizer(model, syntax=output_format.syntax)
    deltas = [detokenizer.add(Token(id, 0), "stop" if id == 2 else None) for id in [*ids, 2]]
    parts = []
    for part in (part for delta in deltas for part in delta.calls):
        add_part(parts, part)
    reasoning = "".join(delta.reasoning for delta in deltas)
    return reasoning, "".join(delta.text for delta in deltas), parts


def as_values(parts):
    return [(part.name, json.loads(part.arguments)) for part in parts]


def output_format(model, tools=TOOLS, structure=None, **options):
    return encode_chat(model, Chat([HI], tools, **options), structure, 9999)[1]


def matcher(model, output_format):
    return load_vocabulary(pack_vocabulary(model)).matcher(output_format.grammar)


def allows(model, output_format, message):
    started = matcher(model, output_format)
    return all(map(started.consume_token, written(model, message))) and started.is_accepting()


def test_every_name_of_the_flag_is_a_format():
    assert set(TOOL_CALL_PARSERS) == CALL_FORMATS.keys() | CALL_FORMAT_ALIASES.keys()


def test_a_prompt_with_calls_and_results_has_transformers_ids(name):
    model, pretrained = styled_model(name, True)
    assert model.call_format == STYLES[name].format
    turn = said(calls_of(name), reasoning="Hm")
    results = [Message("tool", "Done", tool_call_id=call.id) for call in turn.tool_calls]
    messages = [message.for_template() for message in (HI, turn, *results)]
    if name.startswith("deepseek"):
        for call, given in zip(messages[1]["tool_calls"], turn.tool_calls, strict=True):
            call["function"]["arguments"] = given.arguments
    if name == "gpt-oss":
        messages[1]["thinking"] = turn.reasoning
    tools = [tool.for_template() for tool in TOOLS]
    expected = pretrained.apply_chat_template(messages, tools, add_generation_prompt=True)
    assert (
        encode_chat(model, Chat([HI, turn, *results], TOOLS), None, 9999)[0] == expected.input_ids
    )


def test_what_the_template_writes_is_parsed_back_and_may_be_sent_again(model, name):
    ids = written(model, said(calls_of(name), reasoning="Hm"))
    reasoning, content, parts = parsed(model, output_format(model), ids)
    assert (reasoning, content, as_values(parts)) == ("Hm", "", calls_of(name))
    assert len({part.id for part in parts}) == len(parts)
    turn = Message("assistant", tool_calls=[Call(p.name, p.arguments, p.id) for p in parts])
    results = [Message("tool", "Done", tool_call_id=part.id) for part in parts]
    again = model.decode(encode_chat(model, Chat([HI, turn, *results], TOOLS), None, 9999)[0])
    assert all(f"[tool] {part.id}Done" in again for part in parts)
    ids = written(model, said(content="It is [1] <b>", reasoning="Hm"))
    assert parsed(model, output_format(model), ids) == ("Hm", "It is [1] <b>", [])


@pytest.mark.slow
def test_grammars_allow_what_the_template_writes_after_reasoning_if_it_fits(model, name):
    listed = StructuredOutput("json", {"type": "array"})
    forced = output_format(model, tool_choice="required")
    strict = output_format(model, STRICT)
    either = output_format(model, STRICT, listed)
    for reasoning in "", "Hm":
        for held in forced, strict, either:
            assert allows(model, held, said(calls_of(name), reasoning=reasoning))
            for wrong in {"count": 0}, {"zip": "12a"}, {"unit": "m"}, {"other": 1}, {"point": [1]}:
                unfit = said([("get", ARGUMENTS | wrong)], reasoning=reasoning)
                assert not allows(model, held, unfit)
        texts = [said(content=content, reasoning=reasoning) for content in ("[1]", "Hello")]
        assert [
            allows(model, held, text) for held in (forced, strict, either) for text in texts
        ] == [
            *(False, False),
            *(True, True),
            *(True, False),
        ]


def test_whatever_a_forced_calls_grammar_allows_is_parsed_into_a_call_that_fits(model):
    """A random walk through the grammar. A free string would never end, so there is none."""
    random = Random(1)
    schema = SCHEMA | {"properties": {k: v for k, v in SCHEMA["properties"].items() if k != "code"}}
    held = output_format(model, [Tool("get", "Gets", schema)], tool_name="get")
    marks = held.syntax.reasoning_marks
    thought = model.tokenizer.encode(f"{marks.start}Hm{marks.end}", False)
    for _ in range(8):
        walker = matcher(model, held)
        ids = list(thought)
        assert walker.consume_tokens(ids)
        while not walker.is_accepting():
            bits = np.unpackbits(
                np.frombuffer(walker.compute_bitmask(), np.uint8), bitorder="little"
            )
            ids.append(random.choice(np.flatnonzero(bits[: model.vocab_size]).tolist()))
            assert walker.consume_token(ids[-1]) and len(ids) < 2000
        reasoning, content, parts = parsed(model, held, ids)
        [(tool, arguments)] = as_values(parts)
        assert (reasoning, content, tool) == ("Hm", "", "get")
        jsonschema.validate(arguments, schema | {"additionalProperties": False})


def test_no_text_of_a_caller_becomes_a_marker(name):
    model, pretrained = styled_model(name, True)

    def specials(text):
        turn = said([("get", {"code": text, text or "a": text})], text or "a", text or "a")
        result = Message("tool", text, tool_call_id=turn.tool_calls[0].id)
        chat = Chat([Message("user", text), turn, result], [Tool("get", text)])
        return list(filter(model.tokenizer.is_special, encode_chat(model, chat, None, 99999)[0]))

    assert specials("".join(pretrained.added_tokens_encoder)) == specials("")


def test_foreign_ids_become_nine_letters_that_pair_calls_with_results():
    ids = "toolu_01A09q90qw90lq917835lq9", "call_1"
    turn = Message("assistant", tool_calls=[Call("get", "{}", id) for id in ids])
    results = [Message("tool", "!", tool_call_id=id) for id in ids]
    text = styled_model("mistral ids", False)[0].tokenizer.template.render(
        Chat([HI, turn, *results])
    )
    first, second = re.findall(r"\[CALL_ID\]([a-zA-Z0-9]{9})\[", text)
    assert first != second and f"[tool] {first}![tool] {second}!" in text


def test_kimis_own_template_names_a_tool_only_in_the_id():
    style = STYLES["kimi"]
    call = style.call.replace("functions.{{ f.name }}:{{ loop.index0 }}", "{{ c.id }}")
    model = text_model(template(style._replace(call=call)))
    assert model.call_format == "kimi_k2"
    ids = "functions.get:7", "toolu_01"
    turn = Message("assistant", tool_calls=[Call("get", "{}", id) for id in ids])
    results = [Message("tool", "!", tool_call_id=id) for id in ids]
    text = model.tokenizer.template.render(Chat([HI, turn, *results]))
    assert re.findall(r"functions\.get:(\d)", text) == ["7", "1", "7", "1"]
    parts = parsed(model, output_format(model), written(model, said(CALLS)))[2]
    assert as_values(parts) == CALLS


def test_a_default_is_text_for_a_template_that_can_show_no_other():
    source = (
        "{% for tool in tools or [] %}{{ tool.function.description }}"
        "{% for p in tool.function.parameters.properties.values() %}{% if p.default is defined %}"
        " {{ '=' + p.default if p.enum else p.default + 1 }}{% endif %}{% endfor %}{% endfor %}"
    )
    listed = {"a": {"enum": [1, None], "default": None}, "b": {"default": 1}}
    chat = Chat([HI], [Tool("f", "F", {"properties": listed})])
    assert text_model(source).tokenizer.template.render(chat) == "F =null 2"


def test_glm4_gets_tools_in_a_message_and_calls_as_metadata():
    model = text_model(GLM4)
    history = [HI, said([("get.more", {"a": "好"})], "Wait"), Message("tool", "Done")]
    ids, held = encode_chat(model, Chat(history, TOOLS[1:], "required"), None, 9999)
    assert model.decode(ids) == (
        f"## {json.dumps(TOOLS[1].for_template()['function'])}<|user|>\nHi<|assistant|>\nWait"
        '<|assistant|>get.more\n{"a": "好"}<|observation|>\nDone<|assistant|>'
    )
    call = model.tokenizer.encode("get.more\n{}", False)
    assert matcher(model, held).consume_tokens(call)
    assert as_values(parsed(model, held, call)[2]) == [("get.more", {})]
    strict = output_format(model, STRICT)
    for text, allowed in ("get\nthere", True), ("get.more\n{}", True), ("get\n{}", False):
        assert (
            all(map(matcher(model, strict).consume_token, model.tokenizer.encode(text, False)))
            == allowed
        )


def test_phi4_gets_tools_as_text_in_its_system_message():
    model = text_model(PHI4)
    ids, _ = encode_chat(model, Chat([HI, said(CALLS[1:])], TOOLS[1:]), None, 9999)
    assert model.decode(ids) == (
        f"<|system|><|tool|>[{json.dumps(TOOLS[1].for_template()['function'])}]<|/tool|><|user|>Hi"
        '<|assistant|><|tool_call|>[{"name": "get.more", "arguments": {}}]<|/tool_call|>'
        "<|assistant|>"
    )


def load(folder, source, **settings):
    pretrained = tiny.byte_level_tokenizer()
    pretrained.add_tokens(["<|call|>"], special_tokens=True)
    pretrained.chat_template = source
    pretrained.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", **tiny.LLAMA}))
    checkpoint = Checkpoint.open(str(folder))
    return TextModel.load(checkpoint, describe(checkpoint), "tiny", TextSettings(**settings))


def test_start_up_says_that_a_format_is_unknown_and_lets_harmony_end_at_a_call(tmp_path, caplog):
    with caplog.at_level(logging.WARNING):
        model = load(tmp_path, template(STYLES["gpt-oss"]))
        assert model.tokenizer.find("<|call|>") in model.eos_token_ids and not caplog.text
        assert load(tmp_path, XML).eos_token_ids == {2}
    assert "a way of calling tools that kvmesh cannot read" in caplog.text


@pytest.mark.parametrize("given", ["[]", "{thinking: false}", '{"messages": []}'])
def test_bad_default_variables_are_refused_at_start_up(tmp_path, given):
    with pytest.raises(StartupError, match="--default-chat-template-kwargs"):
        load(tmp_path, XML, default_chat_template_kwargs=given)


@pytest.mark.parametrize(
    ("schema", "fitting", "value", "unfitting"),
    [
        ({"format": "date"}, "2024-02-29", "2024-02-29", "2023-02-29"),
        ({"format": "date-time"}, *["2000-12-31T23:59:00.5Z"] * 2, "2000-11-31T23:59:00Z"),
        ({"format": "email"}, "a.b@c-d.org", "a.b@c-d.org", "a@b"),
        ({"format": "ipv4"}, '"1.2.3.4"', "1.2.3.4", '"1.2.3"'),
        ({"pattern": "b/\\d"}, "a\nb/1c", "a\nb/1c", "b/c"),
        ({"pattern": "^a|b$"}, '"cb"', "cb", '"bc"'),
        ({"allOf": [{"maxLength": 3}, {"maxLength": 1}]}, '"a"', "a", '"ab"'),
    ],
)
def test_a_string_between_tags_is_bare_or_else_quoted_to_be_held_to_its_schema(
    schema, fitting, value, unfitting
):
    model = styled_model("minimax", False)[0]
    tool = Tool("f", parameters={"properties": {"a": {"type": "string", **schema}}})
    held = output_format(model, [tool], tool_name="f")
    good, bad = (said([("f", {"a": text})]) for text in (fitting, unfitting))
    assert allows(model, held, good) and not allows(model, held, bad)
    assert as_values(parsed(model, held, written(model, good))[2]) == [("f", {"a": value})]


@pytest.mark.parametrize("properties", [{"a": False}, {"a": {"anyOf": []}}, {"a>b": {}}])
def test_a_required_argument_that_tags_cannot_hold_is_refused(properties):
    tool = Tool("f", parameters={"properties": properties, "required": list(properties)})
    with pytest.raises(InvalidRequest, match="cannot write the argument"):
        output_format(styled_model("minimax", False)[0], [tool], tool_name="f")
