"""Labels are what the model must generate, for templates of every structure."""

import pytest

from support.chats import (
    CALLS,
    PLAIN,
    PROMPT,
    call,
    encode,
    reply,
    resolved_bytes,
    result,
    shown,
    stored,
    user,
)
from tokenfeed.tools.records import make_encoder
from tokenfeed.tools.records.chat.template import Template

TALK = [user("Hi"), reply("Hello"), user("Bye"), reply("Ciao")]
TOOL_TALK = [user("Tide?"), call(), result(), reply("Six"), user("Bye"), reply("Ciao")]
ASKED = '[tide {"port": "Brest"}]'


def each(body, prompt=PROMPT):
    return "{% for m in messages %}" + body + "{% endfor %}" + prompt


REWRITING = (
    "{% set users = messages | selectattr('role', 'eq', 'user') | list %}"
    "{{ raise_exception('nobody asks') if not users }}"
) + each(
    "<turn>{{ m.role }}:"
    "{% if m.role == 'assistant' and 'user' not in messages[loop.index:] | map(attribute='role') %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}" + CALLS + "<end>",
    "{{ '<turn>assistant:<think>' if add_generation_prompt }}",
)


@pytest.mark.parametrize("role", ["user", "system"])
def test_a_template_that_rewrites_earlier_turns_and_refuses_some_prefixes(role):
    messages = [{"role": role, "content": "Tide?"}, *TOOL_TALK[1:-1], reply("Ciao", reasoning_content="Done")]
    assert stored(messages, REWRITING) == (
        f"<turn>{role}:Tide?<end><turn>assistant:«{ASKED}<end>»<turn>tool:high at 6<end>"
        "<turn>assistant:«Six<end>»<turn>user:Bye<end><turn>assistant:<think>«Done</think>Ciao<end>»"
    )


def test_a_reply_that_starts_like_the_prompts_last_tag_is_labelled_whole():
    assert "assistant:«<table><end>»" in stored([user("a"), reply("<table>"), *TALK], REWRITING)


RESULT_INSIDE = each(
    "{% if m.role == 'tool' %}<got>{{ m.content }}</got>{% else %}"
    "{% if loop.first or loop.previtem.role != 'tool' %}<turn>{{ m.role }}:{% endif %}"
    "{% if m.tool_calls %}<ask>"
    + CALLS
    + "</ask>{{ '<got>' if loop.last and not m.tool_responses }}{% endif %}"
    "{% for r in m.tool_responses %}<got>{{ r.response }}</got>{% endfor %}"
    "{{ m.content ~ '<end>' if m.content }}{% endif %}",
    "{{ '<turn>assistant:' if add_generation_prompt and messages[-1].role != 'tool' }}",
)


@pytest.mark.parametrize(
    "turns",
    [
        [call(content="Six", tool_responses=[{"response": 6}])],
        [call(), result("6"), reply("Six")],
    ],
)
def test_a_tools_result_inside_the_turn_is_no_label(turns):
    assert stored([user("Tide?"), *turns], RESULT_INSIDE) == (
        f"<turn>user:Tide?<end><turn>assistant:«<ask>{ASKED}</ask><got>»6</got>«Six<end>»"
    )


@pytest.mark.parametrize(("left", "right"), [("", ""), ("<ask>", "</ask>")])
def test_the_next_roles_marker_is_a_label_where_nothing_else_ends_a_turn(left, right):
    calls = "{% if m.tool_calls %}" + left + CALLS + right + "{% endif %}"
    template = each("<{{ m.role }}>{{ m.content }}" + calls, "{{ '<assistant>' if add_generation_prompt }}")
    asked = f"<user>Tide?<assistant>«{left}{ASKED}{right}<tool>»"
    assert stored(TOOL_TALK, template) == asked + "high at 6<assistant>«Six<user>»Bye<assistant>«Ciao<eos>»"
    assert stored(TOOL_TALK[:2], template) == asked


def test_a_channel_header_after_the_generation_prompt_is_a_label():
    template = each(
        "<turn>{{ m.role }}{{ '<channel>final' if m.role == 'assistant' }}<say>{{ m.content }}"
        "{{ '<over>' if loop.last and m.role == 'assistant' else '<end>' }}",
        "{{ '<turn>assistant' if add_generation_prompt }}",
    )
    assert stored(TALK, template) == (
        "<turn>user<say>Hi<end><turn>assistant«<channel>final<say>Hello<end>»"
        "<turn>user<say>Bye<end><turn>assistant«<channel>final<say>Ciao<over>»"
    )


@pytest.mark.parametrize(
    ("ending", "after"),
    [
        ("<end>", "<turn>assistant:"),
        ("<end>", "{{ '<turn>assistant:' if add_generation_prompt else '<eos>' }}"),
        ("</ask><end>", PROMPT),
        ("</ask><end>", "<turn>assistant:"),
    ],
)
def test_a_turn_ends_with_its_last_closing_token_and_not_with_what_follows_the_conversation(ending, after):
    body = "<turn>{{ m.role }}:{{ m.content }}{{ '<end>' if m.role == 'user' else '" + ending + "' }}"
    text = stored(TALK, each(body, after))
    assert [run.partition("»")[0] for run in text.split("«")[1:]] == ["Hello" + ending, "Ciao" + ending]


def switching(condition):
    header = "assistant:{{ '<think></think>' if " + condition + " }}"
    return each(
        "<turn>{% if m.role == 'assistant' %}" + header + "{% else %}user:{% endif %}{{ m.content }}<end>",
        "{% if add_generation_prompt %}<turn>" + header + "{% endif %}",
    )


def test_an_empty_thought_in_the_generation_prompt_is_no_label():
    quiet = "<turn>user:Hi<end><turn>assistant:<think></think>«Hello<end>»"
    template, off = switching("enable_thinking is false"), {"enable_thinking": False}
    assert stored(TALK[:2], template) == quiet.replace("<think></think>", "")
    assert stored(TALK[:2], template, chat_template_kwargs=off) == quiet
    record = {"messages": TALK[:2], "chat_template_kwargs": off}
    assert stored(record, template, chat_template_kwargs={"enable_thinking": True}) == quiet


def test_a_generation_prompt_that_depends_on_what_the_user_wrote():
    template = switching("'/quiet' in messages[0].content")
    assert stored([user("/quiet"), reply("Hello")], template).endswith(":<think></think>«Hello<end>»")


@pytest.mark.parametrize("test", ["m.content.startswith('!')", "m.content == '!x'"])
def test_a_template_that_looks_at_the_edges_of_a_message(test):
    template = each("<turn>{{ m.role }}:{{ m.content }}{{ '!' if " + test + " }}<end>")
    assert stored([user("!x"), reply("!x"), *TALK[2:]], template) == (
        "<turn>user:!x!<end><turn>assistant:«!x!<end>»<turn>user:Bye<end><turn>assistant:«Ciao<end>»"
    )


def test_a_template_that_adds_to_the_last_question_only():
    template = each("<turn>{{ m.role }}:{{ m.content }}{{ ' Go.' if loop.last and m.role == 'user' }}<end>")
    assert stored([user("a"), call(content="b")], template.replace("<end>", CALLS + "<end>")) == (
        f"<turn>user:a<end><turn>assistant:«b{ASKED}<end>»"
    )
    assert stored(TALK[:2], template) == "<turn>user:Hi<end><turn>assistant:«Hello<end>»"


def test_replies_that_come_first_follow_each_other_or_follow_an_empty_question():
    assert stored([call(), reply("b"), user(""), reply("assistant:")]) == (
        f"<turn>assistant:«{ASKED}<end>» <turn>assistant:«b<end>» <turn>user:<end> "
        "<turn>assistant:«assistant:<end>» "
    )


@pytest.mark.parametrize("arguments", [{"port": "Brest"}, '{"port": "Brest"}'])
@pytest.mark.parametrize(
    "printed",
    [
        "{{ a | tojson }}",
        "{{ '' + a }}",
        "{{ a if a is string else a | tojson }}",
        '{ {%- for key, value in a.items() %}"{{ key }}": "{{ value }}"{% endfor -%} }',
    ],
)
def test_arguments_are_encoded_once_whichever_form_the_record_and_the_template_have(printed, arguments):
    template = PLAIN.replace(
        "{{ c.function.arguments | tojson }}", "{% set a = c.function.arguments %}" + printed
    )
    assert stored([user("Tide?"), call(arguments)], template).endswith(f":«{ASKED}<end>» ")


def test_arguments_that_are_not_json_are_a_bad_record():
    assert encode([user("Tide?"), call("{port")]).bad == [
        (0, "wrong shape", "the arguments of a tool call are not valid JSON")
    ]


def test_templates_that_want_content_as_a_list_or_as_null():
    listed = PLAIN.replace("{{ m.content }}", "{% for part in m.content %}{{ part.text }}{% endfor %}")
    null = PLAIN.replace(
        "{{ m.content }}" + CALLS,
        "{% if m.content is none %}" + CALLS + "{% else %}{{ m.content }}{% endif %}",
    )
    assert stored(TOOL_TALK, listed) == stored(TOOL_TALK, null) == stored(TOOL_TALK)


@pytest.mark.parametrize(
    ("template", "saved"),
    [
        (PLAIN, 1),
        (REWRITING, 1),
        (switching("'Bye' in messages[2].content"), 0),
        (PLAIN.replace("m.content", "m.content | upper"), 0),
        ("{{ messages[2].content }}" + PLAIN, 0),
    ],
    ids=["plain", "rewriting", "looks at the text", "changes the text", "repeats a message"],
)
def test_an_outline_saves_a_rendering_and_gives_the_labels_that_marks_give(template, saved, monkeypatch):
    renderings, render = [], Template.render
    monkeypatch.setattr(Template, "render", lambda *given: renderings.append(1) or render(*given))

    def run():
        encoder = make_encoder(resolved_bytes(), kind="chat", chat_template=template)
        odd = [[*TALK[:3], reply(text)] for text in ("Hello", " Ciao\n", "<think>Hm</think>Ciao", "7<end>é")]
        documents = encoder.encode([{"messages": messages} for messages in odd]).documents
        renderings.clear()
        encoder.encode([{"messages": TALK}])
        return shown(documents.ids, documents.token_columns["loss_mask"]), len(renderings)

    labels, count = run()
    monkeypatch.setattr("tokenfeed.tools.records.chat.template.outline", lambda *_: [])
    assert run() == (labels, count + saved)
