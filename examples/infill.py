"""Train a small GPT-2 to fill in the middle of source files, then ask it for a middle.

python examples/infill.py 'src/**/*.py' --out run/ --prefix 'def add(a, b):' --suffix ' + b'
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel, TrainingArguments, set_seed

from tokenfeed.stream import Pack, TokenStream
from tokenfeed.stream.adapters import TokenStreamTrainer
from tokenfeed.tools import build

SENTINELS = ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", help="files or patterns; each file is one document")
    parser.add_argument("--out", type=Path, required=True, help="for the corpus and the model")
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--prefix", default="import ", help="the text before the middle to ask for")
    parser.add_argument("--suffix", default=" as np\n", help="the text after it")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--heads", type=int, default=4, help="each adds 64 to the model's width")
    parser.add_argument("--seq-len", type=int, default=1024)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    args = parser.parse_args()

    set_seed(0)
    settings = TrainingArguments(
        args.out / "model", max_steps=args.steps, learning_rate=args.learning_rate, save_total_limit=2
    )
    # The build would add the sentinels to its own copy. This one is saved with the model, and needs them too.
    tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)
    tokenizer.add_tokens(SENTINELS, special_tokens=True)
    # With stretches as long as a row, each row has the prefix and suffix of every middle in it.
    options = {"format": "text", "unit": "file", "fim": 0.5, "fim_span": args.seq_len}
    with settings.main_process_first(local=False):
        corpus = build(args.files, args.out / "corpus", tokenizer=tokenizer, **options)
    stream = TokenStream(corpus, Pack(args.seq_len, batch_size=args.batch_size))

    eos = corpus.tokenizer.eos_id
    sizes = {"n_layer": args.layers, "n_head": args.heads, "n_embd": 64 * args.heads}
    tokens = {"vocab_size": corpus.tokenizer.size, "bos_token_id": eos, "eos_token_id": eos}
    model = GPT2LMHeadModel(GPT2Config(n_positions=args.seq_len, **sizes, **tokens))
    trainer = TokenStreamTrainer(model, settings, train_dataset=stream, processing_class=tokenizer)
    trainer.train()
    trainer.save_model()

    prompt = tokenizer(f"<fim_prefix>{args.prefix}<fim_suffix>{args.suffix}<fim_middle>").input_ids
    ids = torch.tensor([prompt], device=model.device)
    written = model.eval().generate(ids, max_length=min(args.seq_len, len(prompt) + 64), pad_token_id=eos)
    print(f"middle: {tokenizer.decode(written[0, len(prompt) :], skip_special_tokens=True)!r}")


if __name__ == "__main__":
    main()
