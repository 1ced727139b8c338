"""The columns of a corpus built with `--kind qa`. A document's prefix holds its question."""

from .manifest import Column

#: The record's own id, or "" if it has none.
RECORD_ID = Column("id", "document", "text")
CONTEXT = Column("context", "document", "text")
#: The texts of all the record's answers, as a JSON list.
ANSWERS = Column("answers", "document", "text")
#: The first answer is `document[answer_start:answer_stop]`. Both are 0 where there is none.
ANSWER_START = Column("answer_start", "document", "uint32")
ANSWER_STOP = Column("answer_stop", "document", "uint32")
#: A token of the context stands for `context[char_start:char_stop]`. Both are 0 for other tokens.
CHAR_START = Column("char_start", "token", "uint32")
CHAR_STOP = Column("char_stop", "token", "uint32")

QA_COLUMNS = (ANSWER_START, ANSWER_STOP, CHAR_START, CHAR_STOP, RECORD_ID, ANSWERS, CONTEXT)

#: In a record of two sides, `document[first_start:first_stop]` is the first side without its special tokens.
FIRST_START = Column("first_start", "document", "uint32")
FIRST_STOP = Column("first_stop", "document", "uint32")

#: The kinds whose documents are two sequences end to end, and no one text. Each has its objective.
TWO_SIDED = {"seq2seq": "Seq2Seq", "preference": "Preference"}
