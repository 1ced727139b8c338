"""The columns that the kinds of record store in blocks, beside the ids."""

from .manifest import Column

# Question answering.

#: The id that the input gave the record, or "" if it has none.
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

# Records of two sequences, such as a source and its target.

#: In a record of two sides, `document[first_start:first_stop]` is the first side without its special tokens.
FIRST_START = Column("first_start", "document", "uint32")
FIRST_STOP = Column("first_stop", "document", "uint32")

#: The kinds whose documents are two sequences end to end, each with the name of the objective that reads it.
TWO_SIDED = {"seq2seq": "Seq2Seq", "preference": "Preference"}

# Classification and tagging.

#: A classified record's class, by name, or its number for regression. In a list of classes, a line feed ends
#: each, and an empty list is one line feed. "" stands for no label.
LABEL = Column("label", "document", "text")
#: How a stream asks for LABEL: as one numpy array of bytes, so that no Python runs for each document.
LABEL_BYTES = Column("label", "document", "bytes")
#: The first token of each word has the word's number, counted from 1, and the `tag_key` of its tag. Other
#: tokens have 0 in both.
WORD = Column("word", "token", "uint32")
TAG = Column("tag", "token", "uint64")
