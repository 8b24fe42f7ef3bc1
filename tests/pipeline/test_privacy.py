"""Training rows and rare cells leave only on request. The tests search the files' bytes."""

import pickle
import re
import warnings

import keras
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from helpers import LAYERS, X, Y, bytes_in, pipeline_of, skip_on_older_keras

import keras_nntrf as nntrf
from keras_nntrf.data import privacy
from keras_nntrf.methods.answers import novelty

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ON_TENSORFLOW = keras.backend.backend() == "tensorflow"
FORMATS = {"tf_saved_model": "m", "onnx": "m.onnx"}
FORMATS |= {"litert": "m.tflite"} if ON_TENSORFLOW else {}


def share_found(rows, content):
    return np.mean([value.tobytes() in content for value in np.float32(rows).ravel()])


@pytest.fixture(scope="module")
def automatic():
    return nntrf.auto_pipeline(X, Y, seed=0, verbose=0)


@pytest.mark.parametrize("output", ["scores", "embedding", "novelty"])
@pytest.mark.parametrize("is_loaded", [False, True])
def test_an_automatic_model_is_refused(automatic, output, is_loaded, tmp_path):
    model = pickle.loads(pickle.dumps(automatic)) if is_loaded else automatic
    with pytest.raises(ValueError, match=r"`keep_rows=True`.*keep_rows=False"):
        model.export(tmp_path / "m", outputs=[output])
    assert not list(tmp_path.iterdir())


@pytest.mark.also_on_jax
@pytest.mark.slow
def test_on_request_the_file_has_them(automatic, tmp_path):
    automatic.export(tmp_path / "m", keep_rows=True, verbose=False)
    centers = automatic.reducer.weight_values()["member0_0_turned_centers"]
    centers = np.append(centers, automatic.reducer.weight_values()["member0_0_plain_centers"])
    assert share_found(centers[centers != 0], bytes_in(tmp_path)) > 0.9


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.slow
def test_a_users_knn_gives_its_rows_with_the_scores_only(format, tmp_path):
    if format == "litert":
        skip_on_older_keras("needs Keras's LiteRT export")
    model = pipeline_of([LAYERS["nntrf"](), nntrf.KNNLayer("auto")], X, Y)
    model, path = pickle.loads(pickle.dumps(model)), tmp_path / FORMATS[format]
    model.export(path, format, verbose=False, outputs=["embedding"])
    assert share_found(model.predictor.rows.numpy(), bytes_in(tmp_path)) < 0.05
    with pytest.raises(ValueError, match="behind `novelty`"):
        model.export(path, format, outputs=["scores", "novelty"])
    model.export(path, format, verbose=False)
    assert share_found(model.predictor.rows.numpy(), bytes_in(tmp_path)) > 0.9


@pytest.mark.parametrize("name", ["nonlinear", "kernel_ridge"])
def test_kernel_layers_are_refused(name, tmp_path):
    with pytest.raises(ValueError, match="would hold training rows"):
        pipeline_of([LAYERS[name]()], X, Y).export(tmp_path / "m")


@pytest.mark.usefixtures("quick_members")
def test_the_report_counts_the_rows(capsys):
    nntrf.auto_pipeline(X, Y, sample_weight=np.arange(120) >= 20)
    assert "holds all 100 training rows" in capsys.readouterr().out


SECRETS = ["zoltan", "quokka", "555-7731", "xerxes", "ulterior"]


def planted(rng, with_words):
    """A frame whose secrets have four rows, or eight rows of one household."""
    households = np.arange(320) // 8
    x = pd.DataFrame({"town": rng.choice(["Aarau", "Bern"], 320), "pay": rng.normal(5e4, 9e3, 320)})
    x["height"] = rng.normal(170, 9, 320).round(1).astype(str)
    x.loc[[0, 50, 100, 150], "town"], x.loc[8:15, "town"] = "zoltan", "xerxes"
    x.loc[[1, 51], "height"] = "ring 555-7731 x"
    if with_words:
        x["remark"] = [" ".join(rng.choice(list("abcdefghij"), 5)) for _ in range(320)]
        x.loc[[2, 52, 102, 152], "remark"] += " quokka"
        x.loc[16:23, "remark"] += " ulterior"
    return x, x.pay > 5e4, households


@pytest.mark.slow
@pytest.mark.parametrize("with_words", [False, *[True] * ON_TENSORFLOW])
def test_a_model_without_rows_has_no_rare_cell_in_any_file(with_words, rng, tmp_path, capsys):
    x, y, households = planted(rng, with_words)
    model = nntrf.auto_pipeline(x, y, keep_rows=False, groups=households, seed=0)
    assert "holds no training rows" in capsys.readouterr().out
    model.save(tmp_path / "m.keras")
    model.save_weights(tmp_path / "m.weights.h5")
    (tmp_path / "m.pickle").write_bytes(pickle.dumps(model))
    for format in ["tf_saved_model", *["onnx"] * (not with_words)]:
        outputs = ["scores", "embedding", "novelty"]
        model.export(tmp_path / FORMATS[format], format, verbose=False, outputs=outputs)
    content = bytes_in(tmp_path)
    assert b"Aarau" in content
    assert [secret for secret in SECRETS if secret.encode() in content] == []
    assert share_found(x.pay, content) < 0.02
    assert model(x[1:2]).shape == (1, 2)  # though its note is not known

    updated = nntrf.auto_pipeline(x, y, align_to=model, verbose=0)
    assert not any(layer.holds_rows for layer in updated.pipeline_steps())
    assert {"town=xerxes", "town=zoltan"} & set(updated.encoder.output_names) == {"town=xerxes"}


@pytest.fixture(scope="module")
def private():
    """A model without rows, and its frame. The first row has secrets, and five further copies."""
    rng = np.random.default_rng(5)
    x = pd.DataFrame({"rent": rng.lognormal(7, 0.4, 150), "area": rng.uniform(20, 90, 150)})
    x["clock"] = 1.7e9 + rng.uniform(0, 3000, 150).round()
    x["built"] = pd.to_datetime(rng.integers(10**9, 14 * 10**8, 150), unit="s")
    x["street"] = ["Lone Lane", *(f"road {i % 14}" for i in range(149))]
    y = 2 * x.area + x.rent / 50 + 9 * (np.arange(150) % 14) + rng.normal(size=150)
    x.loc[7, "rent"] = 987654.3
    for name, secret, usual in [
        ("debt", 73519.25, np.nan),
        ("fine", 6131.75, 0.0),
        ("visit", pd.Timestamp("2019-05-17 13:11:07"), pd.NaT),
        ("gait", np.array([0.8371, -2.6193, 1.4457]), None),
    ]:
        x[name] = [secret] + [usual] * 149
    x, y = (part.iloc[np.r_[:150, [0] * 5]] for part in (x, y))
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
        members = [[nntrf.BoostedTreesLayer()], [nntrf.MLPLayer(4, restarts=1, decay=0.01)]]
        patch.setattr("keras_nntrf.auto.members_for", lambda *_, **__: members)
        patch.setattr(
            "keras_nntrf.pipeline.stacked.stacking.best_weights", lambda *_: np.ones(2) / 2
        )
        return nntrf.auto_pipeline(x, y, keep_rows=False, seed=0, verbose=0), x


def share_near(values, stored, tolerance=1e-6):
    values, stored = np.ravel(values)[:, None], np.ravel(stored)
    return np.isclose(stored, values, rtol=tolerance, atol=0).any(axis=1).mean()


def test_a_model_without_rows_has_no_rows_number_in_its_file(private, tmp_path):
    model, x = private
    model.save(tmp_path / "m.keras")
    content = bytes_in(tmp_path)
    ends = [x[name].agg(end) for name in ("rent", "area") for end in ("min", "max")]
    numbers = [x.debt.max(), x.fine.max(), *x.gait.iloc[0], *np.abs(x.gait.iloc[0]), *ends]
    assert share_found(numbers, content) == 0
    assert not any(np.float64(number).tobytes() in content for number in numbers)
    seconds = pd.concat([x.built, x.visit.dropna()]).to_numpy("datetime64[s]").astype(int)
    written = set(map(int, re.findall(rb"\d{10}", content)))
    assert not written & {*seconds, x.clock.median()} and b"Lone Lane" not in content


def test_no_stored_range_gives_an_extreme_away(private):
    model, x = private
    stack, strange = model.reducer.weight_values(), model.require_novelty().weight_values()
    network = {name.removeprefix("member1_0_"): value for name, value in stack.items()}
    for place, name in enumerate(["rent", "area"]):
        values = np.unique(x[name])
        extremes = values[[0, 1, -2, -1]]
        for weights, ends in [
            (stack, stack["limits"]),
            (stack, stack["trend_ends"]),
            (network, stack["member1_0_limits"]),
            (strange, strange["range_columns"][:2]),
        ]:
            for margin in (0, 3):  # deviations, by which limits lie beyond the rows
                inner = ends[:, place] + [margin, -margin]
                raw = inner * weights["scale"][place] + weights["mean"][place]
                assert share_near(extremes, raw, 1e-5) == 0
        midpoints = (values[1:] + values[:-1]) / 2
        assert share_near(midpoints, stack["member0_0_trees_thresholds"]) < 0.02
        assert share_near(midpoints, model.records().drift.summary_edges.numpy(), 2e-5) < 0.02
    built = model.encoder.encodings()["built"]
    first, last = pd.to_datetime(
        built.start + 86_400 * np.array(built.training_range[:2]), unit="s"
    )
    assert first < x.built.min() and x.built.max() < last
    assert last - first < 1.2 * (x.built.max() - x.built.min())


def test_a_lone_rows_values_have_no_effect(private):
    model, x = private
    blank = x[:1].assign(street="nowhere", debt=np.nan, fine=0.0, visit=pd.NaT, gait=None)
    assert model.predict(x[:1]) == pytest.approx(model.predict(blank), rel=1e-3)
    outputs = dict(zip(model.encoder.output_names, np.ravel(model.encoder(x[:1])), strict=True))
    assert outputs["street:mean"] == outputs["street:count"] == 0


def test_a_model_without_rows_warns_of_unseen_categories(private):
    model, x = private
    with pytest.warns(UserWarning, match="column 'street' are unseen"):
        model.predict(x.assign(street="new " + x.street))


def test_a_column_of_mostly_rare_values_gets_no_such_warning(recwarn):
    encoder = nntrf.TableEncoder(categorical=["code"], min_frequency=5)
    encoder.adapt({"code": np.r_[[0] * 10, 1:191]})
    encoder({"code": np.arange(100, 140)})
    assert not recwarn


def test_a_trend_goes_on_without_rows_too(rng):
    x, slopes = np.column_stack([rng.normal(size=300), rng.integers(1, 6, 300)]), [-4, 2]
    model = nntrf.auto_pipeline(x, x @ slopes, keep_rows=False, seed=0, verbose=0)
    far = np.array([[-5.0, 3], [6, 3], [0, 8]])
    assert model.predict(far)[:, 0] == pytest.approx(far @ slopes, abs=0.6)


@pytest.mark.parametrize("container", [np.array, scipy.sparse.csr_array])
def test_which_columns_are_erased(container):
    x = np.zeros((40, 5))
    x[:, 3:] = 7, np.nan
    x[-4:, 0], x[20:25, 1], x[12:20, 2], x[0, 3], x[:2, 4] = 3, 3, 3, 9, 5
    holders = np.r_[:12, [12] * 8, 13:33]
    limits = privacy.erasing_limits(container(x), holders)
    np.testing.assert_array_equal(limits[1], [0, np.inf, 0, 7, np.nan])


def test_each_mean_behind_novelty_mixes_five_groups(rng):
    groups = rng.integers(60, size=500)
    points = rng.normal(size=(60, 3))[groups] + 0.01 * rng.normal(size=(500, 3))
    labels = np.where(groups < 3, 2, groups % 2)
    centers = novelty._near_rows(points, labels, groups, 5)
    assert len(centers) >= 6
    assert min(len(set(groups[members])) for members, _ in centers) >= 5


def test_the_groups_reach_those_means(rng):
    groups = np.arange(400) // 20
    x = rng.normal(size=(20, 4))[groups] + 1e-3 * rng.normal(size=(400, 4))
    model = pipeline_of([LAYERS["nntrf"]()], x, groups % 2, groups=groups)
    assert len(model.require_novelty().centers.numpy()) <= 4
