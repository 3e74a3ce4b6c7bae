import pytest
from support.images import draw_nuclei, generate_centres, write_image

import cellflow

NAMES = ("<script>.png", "=SUM(1).png", "a#b.png", "../up.png")


@pytest.fixture(scope="package")
def classified(tmp_path_factory):
    """A run with a model of a slide, a blank crop and crops with awkward names."""
    root = tmp_path_factory.mktemp("classified")
    write_image(root / "in/slide.tif", draw_nuclei(300, 300), mpp=0.5)
    write_image(root / "in/blank.png", draw_nuclei(60, 60, centres=[]))
    for seed, name in enumerate(NAMES):
        write_image(root / "in" / name, draw_nuclei(90, 120, seed=seed))
    classes = ["low/high", 'a "b" µ']
    rows = [
        f'slide.tif,{x},{y},"{classes[i % 2].replace(chr(34), chr(34) * 2)}"'
        for i, (y, x) in enumerate(generate_centres(300, 300))
    ]
    (root / "in/points.csv").write_text("\n".join(["image,x,y,class", *rows]))
    options = {"segmenter": "watershed", "features": "shape", "classifier": "elm", "folds": 0}
    cellflow.train(root / "in/points.csv", root / "m", **options)
    rows = ["slide.tif,=1+1", "blank.png,p1", *(f"{name}," for name in NAMES)]
    (root / "in/list.csv").write_text("\n".join(["image,.patient", *rows]))
    return cellflow.run(
        root / "in/list.csv", root / "out", model=root / "m", mpp=0.5, tile_size=128
    )
