"""Train on one split with one tool's defaults, classify its test photos, and save the result as JSON.

``orthokit`` is whichever version Python finds, so that a released one can be measured too. Times are CPU
seconds. ``seconds`` runs from the start of the process, imports included, until the test photos are scored.
"""

import argparse
import json
import os
import time
from pathlib import Path


def cpu_seconds():
    return sum(os.times()[:4])


def with_orthokit(split, files, run, epochs):
    import orthokit as ok

    ok.train(split, out=run, overwrite=True, **{} if epochs is None else {"epochs": epochs})
    seconds, classifier = cpu_seconds(), ok.load(run)
    classifier.predict(files[:2])
    began = time.process_time()
    labels = [prediction.label for prediction in classifier.predict(files)]
    return labels, seconds, time.process_time() - began


def with_fastai(split, files, run, epochs):
    import fastai.vision.all as fastai

    fastai.set_seed(0)
    block = fastai.DataBlock(
        (fastai.ImageBlock, fastai.CategoryBlock),
        get_items=fastai.get_image_files,
        get_y=fastai.parent_label,
        splitter=fastai.IndexSplitter([]),  # Every training photo is learnt from.
        item_tfms=fastai.Resize(224),
        batch_tfms=fastai.aug_transforms(),
    )
    # Its default batch of 64 is more than the smallest sets hold. Under 16, one thread has slower kernels.
    data = block.dataloaders(split / "train", bs=16, num_workers=0)
    learner = fastai.vision_learner(data, "resnet50.a1_in1k", path=run)
    with learner.no_bar():
        learner.fine_tune(epochs or 8)
        began = time.process_time()
        probabilities, _ = learner.get_preds(dl=data.test_dl(files))
    return [data.vocab[row.argmax()] for row in probabilities], cpu_seconds(), time.process_time() - began


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tool", choices=["orthokit", "fastai"])
    parser.add_argument("split", type=Path, help="One of the folders that photos.py writes.")
    parser.add_argument("out", type=Path, help="Gets SPLIT.json, and the run as SPLIT.")
    parser.add_argument("--epochs", type=int)
    args = parser.parse_args()
    files, run = sorted(args.split.glob("test/*/*")), args.out / args.split.name
    train = with_fastai if args.tool == "fastai" else with_orthokit
    args.out.mkdir(parents=True, exist_ok=True)
    labels, seconds, predicting = train(args.split, files, run, args.epochs)
    correct = "".join("01"[label == file.parent.name] for label, file in zip(labels, files, strict=True))
    result = {"correct": correct, "seconds": seconds, "predict_ms": 1000 * predicting / len(files)}
    run.with_suffix(".json").write_text(json.dumps(result))
    print(f"{run}: {correct.count('1') / len(files):.1%} in {seconds:.1f} s, {result['predict_ms']:.1f} ms")
