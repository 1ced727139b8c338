"""Pretrain T5 by span corruption, on a file with one document a line.

python examples/t5.py lines.txt --out run/

The default rows of 568 tokens become about 512 inputs and 114 labels, as in T5's own training.
"""

import argparse
from pathlib import Path

from transformers import AutoTokenizer, T5Config, T5ForConditionalGeneration, TrainingArguments, set_seed

from tokenfeed.stream import Concat, SpanCorruption, TokenStream
from tokenfeed.stream.adapters import TokenStreamTrainer
from tokenfeed.tools import build


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lines", help="a UTF-8 text file")
    parser.add_argument("--out", type=Path, required=True, help="for the corpus and the model")
    parser.add_argument("--tokenizer", default="google-t5/t5-small", help="one with <extra_id_N> sentinels")
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--heads", type=int, default=8, help="each adds 64 to the model's width")
    parser.add_argument("--seq-len", type=int, default=568)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    args = parser.parse_args()

    set_seed(0)
    settings = TrainingArguments(
        args.out / "model", max_steps=args.steps, learning_rate=args.learning_rate, save_total_limit=2
    )
    tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)
    # Under torchrun, the other ranks wait here and then find the corpus.
    with settings.main_process_first(local=False):
        corpus = build(args.lines, args.out / "corpus", tokenizer=tokenizer, format="text")
    layout = Concat(args.seq_len, batch_size=args.batch_size, isolate=False)
    stream = TokenStream(corpus, layout, objective=SpanCorruption(0.15, mean_span_length=3))

    config = T5Config(
        vocab_size=corpus.tokenizer.size,
        num_layers=args.layers,
        num_heads=args.heads,
        d_model=64 * args.heads,
        d_ff=256 * args.heads,
        pad_token_id=stream.pad_id,
        eos_token_id=corpus.tokenizer.eos_id,
        decoder_start_token_id=stream.pad_id,
    )
    model = T5ForConditionalGeneration(config)
    trainer = TokenStreamTrainer(model, settings, train_dataset=stream, processing_class=tokenizer)
    trainer.train()
    trainer.save_model()
    print(f"saved after step {trainer.state.global_step:,} in {settings.output_dir}")


if __name__ == "__main__":
    main()
