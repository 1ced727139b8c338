"""A chat template that does not end stops the build with a short error."""

import signal

import pytest

from support.chats import PLAIN, byte_tokenizer, reply, user
from tokenfeed.shards import UsageError
from tokenfeed.tools import build
from tokenfeed.tools.records.chat import template as rendering

LOOPS = {
    "ranges": "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
    "recursion": "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
    "doubling": "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(50) }}",
}


@pytest.mark.parametrize("when", ["true", "messages[0].content == 'Loop'"], ids=["always", "on one record"])
@pytest.mark.parametrize("loop", LOOPS)
def test_a_looping_template_is_refused_and_never_skipped(tmp_path, monkeypatch, loop, when):
    monkeypatch.setattr(rendering, "_SECONDS", 0.5)
    template = f"{{% if {when} %}}{LOOPS[loop]}{{% endif %}}{PLAIN}"
    records = [{"messages": [user(text), reply("Yes")]} for text in ("Hello", "Loop")]
    options = {"tokenizer": byte_tokenizer(), "kind": "chat", "on_error": "skip", "workers": 1}
    handler = signal.getsignal(signal.SIGVTALRM)
    with pytest.raises(UsageError, match=r"The chat template loops.*`chat_template`") as caught:
        build(records, tmp_path / "chats", chat_template=template, **options)
    assert len(str(caught.value)) < 300
    assert (signal.getsignal(signal.SIGVTALRM), signal.getitimer(signal.ITIMER_VIRTUAL)) == (handler, (0, 0))
    assert len(build(records, tmp_path / "chats", chat_template=PLAIN, **options)) == 2
