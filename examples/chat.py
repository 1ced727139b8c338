"""Fine-tune a chat model on the assistant's turns, then see that it stops by itself.

python examples/chat.py conversations.jsonl --model HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import tempfile

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tokenfeed.stream import CausalLM, Pack, TokenStream
from tokenfeed.tools import build


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="conversations, prompts with completions, or Alpaca records")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seq-len", type=int, default=1024)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    parser.add_argument("--ask", default="Who are you?", help="a question for the trained model")
    args = parser.parse_args()

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.learning_rate)

    with tempfile.TemporaryDirectory() as folder:
        corpus = build(args.data, folder, tokenizer=tokenizer, kind="chat")
        # A conversation that is longer than a row is left out, and the stream logs how many are.
        layout = Pack(args.seq_len, batch_size=2, overflow="drop")
        stream = TokenStream(corpus, layout, objective=CausalLM())
        print(f"{len(corpus)} conversations, {stream.summary().documents_cut} of them longer than a row")
        loader = stream.loader()
        model.train()
        for epoch in range(args.epochs):
            loader.set_epoch(epoch)
            total, labels = 0.0, 0
            for batch in loader:
                loss = model(**batch.to(device)).loss
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                total, labels = total + loss.item() * batch.num_labels, labels + batch.num_labels
            print(f"epoch {epoch}: loss {total / labels:.3f} over {labels} labels")

    question = [{"role": "user", "content": args.ask}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    output = model.eval().generate(
        **prompt.to(device), max_new_tokens=64, do_sample=False, pad_token_id=stream.pad_id
    )
    print(f"reply: {tokenizer.decode(output[0, prompt['input_ids'].shape[1] :])!r}")


if __name__ == "__main__":
    main()
