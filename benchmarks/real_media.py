"""Workloads whose photos and speech are cut from real files, which compress and decode unlike generated ones."""

import random
from dataclasses import replace
from functools import partial

import numpy as np
import soundfile
import soxr
from PIL import Image, ImageOps

from benchmarks import workloads
from synthetic import media


def crop_photo(files, seed):
    """Each seed gives another region, at the size of the generated photo."""
    generator, size = random.Random(seed), workloads.PHOTO_SIZES[seed % len(workloads.PHOTO_SIZES)]
    photo = ImageOps.exif_transpose(Image.open(generator.choice(files))).convert("RGB")
    centering = generator.random(), generator.random()
    return "jpg", media.encode_image(ImageOps.fit(photo, size, bleed=generator.uniform(0, 0.1), centering=centering))


def cut_speech(files, seed):
    generator, sample_rate = random.Random(seed), (16_000, 44_100, 48_000)[seed % 3]
    recordings = (
        soundfile.read(file, dtype="float32", always_2d=True) for file in generator.sample(files, min(4, len(files)))
    )
    waveform = np.concatenate([soxr.resample(values.mean(1), rate, sample_rate) for values, rate in recordings])
    segment = np.resize(
        np.roll(waveform, generator.randrange(len(waveform))), int(generator.uniform(3, 7) * sample_rate)
    )
    return "flac", media.encode_audio(segment, sample_rate, "FLAC")


def use_real_media(workload, directory):
    """Return `workload` with the photos and the speech under `directory`. Other media stay generated."""
    substitutes = {
        generate: partial(cut, files)
        for generate, cut, suffixes in (
            (workloads.generate_photo, crop_photo, (".jpg", ".jpeg")),
            (workloads.generate_speech, cut_speech, (".flac", ".wav")),
        )
        if (files := sorted(file for file in directory.rglob("*") if file.suffix.lower() in suffixes))
    }
    if not substitutes:
        raise SystemExit(f"{directory} has no JPEG, FLAC or WAV file")
    generators = {kind: substitutes.get(generate, generate) for kind, generate in workload.media_generators.items()}
    return replace(workload, media_generators=generators)
