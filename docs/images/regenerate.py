"""Trains a few small networks on scikit-learn's digits, and takes this folder's pictures of the real tab.

python docs/images/regenerate.py [--logdir FOLDER]
"""

import argparse
import io
import sys
import tempfile
from pathlib import Path

from PIL import Image

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parents[1]))

from tests.tb_plugin import serving  # noqa: E402


def train(logdir):
    import keras
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    import keras_gd7 as gd7

    x, y = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split((x / 16).astype("float32"), y, random_state=0)

    def run(name, optimizer, widths=(64, 64), activation="relu", batch_size=32, epochs=12, every=15, guarded=False):
        keras.utils.set_random_seed(0)
        hidden = [keras.layers.Dense(width, activation, name=f"hidden_{n}") for n, width in enumerate(widths, 1)]
        model = keras.Sequential([keras.Input((64,)), *hidden, keras.layers.Dense(10, name="logits")])
        model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        callbacks = [gd7.callbacks.ConvergenceMonitor(logdir / name, (x, y), every=every)]
        if guarded:
            callbacks.append(gd7.callbacks.StabilityGuard((x, y)))
        model.fit(x, y, batch_size, epochs, verbose=0, callbacks=callbacks, validation_data=(x_test, y_test))

    run("adam", keras.optimizers.Adam(1e-3))
    run("momentum", keras.optimizers.SGD(0.02, momentum=0.9))
    run("rate-too-high", keras.optimizers.SGD(1.0, momentum=0.9))
    run("deep-sigmoid", keras.optimizers.SGD(0.1), widths=(32,) * 11, activation="sigmoid")
    run("guarded", keras.optimizers.SGD(1.0, momentum=0.9), guarded=True)


def save(tab, name):
    tab.page.mouse.move(0, 0)
    tab.frame.evaluate("document.activeElement.blur()")
    picture = Image.open(io.BytesIO(tab.page.screenshot())).convert("RGB")
    picture.save(HERE / f"{name}.png", optimize=True)


def tick(tab, *runs):
    tab.frame.get_by_role("button", name="None", exact=True).click()
    for run in runs:
        tab.settle().frame.get_by_role("checkbox", name=run, exact=True).check()
    return tab.settle()


def photograph(logdir):
    with serving.tensorboard(logdir) as server, serving.chromium() as browser:
        server.wait_for_runs(len(list(logdir.iterdir())))
        with serving.open_tab(browser, server.url, width=1200, height=830) as tab:
            save(tick(tab, "adam", "momentum").view("Learning rates"), "rates")
            save(tick(tab, "guarded", "momentum").view("Stability"), "stability")
            tick(tab, "deep-sigmoid").view("Layers").frame.get_by_role("combobox", name="Measure").select_option(
                "gradient_norm"
            )
            tab.page.set_viewport_size({"width": 1200, "height": 592})
            save(tab.settle(), "layers")
            tab.page.set_viewport_size({"width": 1200, "height": 700})
            save(tick(tab, "adam", "momentum", "rate-too-high").view("Overview"), "overview")
        with serving.open_tab(browser, server.url, width=1200, height=985, dark=True) as tab:
            save(tick(tab, "momentum").view("Spectrum"), "spectrum")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--logdir", type=Path, help="keep the runs here, and reuse them if they are there")
    with tempfile.TemporaryDirectory() as scratch:
        logdir = (parser.parse_args().logdir or Path(scratch, "logs")).absolute()
        if not logdir.exists():
            train(logdir)
        photograph(logdir)


if __name__ == "__main__":
    main()
