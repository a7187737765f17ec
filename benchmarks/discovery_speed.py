"""Times a discovery: preparing, beside its two models' bare passes; and a re-ranked queue on 10,000 images.

SET is a directory as for discovery.py. The large dataset repeats its images' proposals under new file names.
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import fiftyone as fo
import numpy as np
import torch
from scripted import load_directory

import fiftyone_dualmem as dm
from fiftyone_dualmem.discovery import owl_proposer
from fiftyone_dualmem.discovery.api.proposals import hash_quantizer, open_proposal_store, read_quantizer
from fiftyone_dualmem.io.pixels import load_image
from fiftyone_dualmem.models.encoders.loading import choose_device, load_encoder
from fiftyone_dualmem.models.encoders.preprocessing import make_full_view
from fiftyone_dualmem.storage.selection import SampleSelection


def link_images(paths, count):
    """Under new names, which no cache knows."""
    directory = Path(tempfile.mkdtemp())
    for n in range(count):
        (directory / f"{directory.name}-{n:05}.jpg").symlink_to(paths[n % len(paths)])
    dataset = fo.Dataset()
    dm.import_images(dataset, directory)
    return dataset


def measure_discover(paths, count=24):
    processor, owl, device = owl_proposer._load_model()
    tower = load_encoder(owl_proposer.CRITIC, *choose_device())
    images = [load_image(path) for path in paths[:count]]
    scaled = [
        make_full_view(image, np.zeros((0, 4)), tower.patch_size, owl_proposer.CRITIC.patches)[0] for image in images
    ]
    views = [tower.to_input_tensor(pixels) for pixels in scaled]
    inputs = [processor.image_processor(image, return_tensors="pt").pixel_values.to(device) for image in images]
    dataset = link_images(paths, count)
    start = time.process_time()
    with torch.inference_mode():
        for pixels, view in zip(inputs, views, strict=True):
            owl.image_embedder(pixel_values=pixels)
            tower.network.forward_features(view)
    bare = time.process_time() - start
    dm.discover(dataset)
    discover_seconds = time.process_time() - start - bare
    print(
        f"{count} images, in CPU seconds: bare passes {bare:.1f}, discover {discover_seconds:.1f}, "
        f"ratio {discover_seconds / bare:.2f}"
    )
    dataset.delete()


def measure_ranking(small, count=10_000):
    selection = SampleSelection(small)
    store = open_proposal_store(selection)
    quantizer = read_quantizer(store)
    quantizer_hash = hash_quantizer(store, quantizer)
    buffers = store.read_proposals(quantizer_hash, selection.keys)
    dataset = link_images(selection.images.path, count)
    large = SampleSelection(dataset)
    open_proposal_store(large).write_quantizer(quantizer.serialize())
    for n, key in enumerate(large.keys.tolist()):
        open_proposal_store(large).write_proposals(quantizer_hash, key, buffers[n % len(buffers)])
    dm.discover(dataset, "found")
    review = dm.Review(dataset, "found", reviewer="script")
    for _ in range(4):
        start = time.perf_counter()
        ids = dm.build_queue(dataset, "found", size=50).values("id")
        print(f"a queue on {count:,} images: {time.perf_counter() - start:.1f} s", flush=True)
        review.record({box: ("novel" if n % 3 else "background", f"class {n % 4}") for n, box in enumerate(ids)})
    print(f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.1f} GB")
    dataset.delete()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("set", type=Path)
    directory = parser.parse_args().set
    fo.config.show_progress_bars = False
    few, _ = load_directory(directory)
    dm.discover(few, "found", cache=True)
    measure_ranking(few)
    measure_discover(few.values("filepath"))
