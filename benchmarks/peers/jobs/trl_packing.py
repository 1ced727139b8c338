"""`datasets` with TRL's collator, as `SFTTrainer` uses them. Packing is off the clock."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader
from trl import pack_dataset
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

from ...arrow import documents
from ...epochs import BATCH_SIZE, SEQ_LEN, epochs


def read(source: str) -> Iterator[dict[str, Any]]:
    rows = pack_dataset(documents(source)[0], SEQ_LEN, "bfd_split")
    collate = DataCollatorForLanguageModeling(pad_token_id=0, padding_free=True)
    loader = DataLoader(rows, BATCH_SIZE, shuffle=True, collate_fn=collate)
    return epochs(lambda _: loader, lambda batch: batch["input_ids"])
