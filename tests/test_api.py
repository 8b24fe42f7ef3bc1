"""The public names and signatures are a contract. `released/api.txt` may gain, but never lose."""

import dataclasses
import inspect

from helpers import ROOT

import keras_nntrf as nntrf

PINNED = (ROOT / "tests/released/api.txt").read_text().splitlines()
# Keras and KerasTuner call these, and define their signatures.
HOOKS = {"build", "call", "compute_output_shape", "fit", "from_config", "get_config"}
HOOKS |= {"load_own_variables", "run_trial"}
# The package's own modules call these on each other. They are not part of the contract.
HOOKS |= {"storable", "as_model_input", "blocks", "describe", "differences_from", "encode_inputs"}
HOOKS |= {"encoded_columns", "encodings", "fit_on_fold", "fit_rows", "from_description"}
HOOKS |= {"get_settings", "install", "installing", "is_adapted", "judges_held_out_rows", "learn"}
HOOKS |= {"learned_target", "learned_task", "model_inputs", "prefers_sparse", "projection"}
HOOKS |= {"read_columns", "refit", "require_free", "schema", "study", "takes_text"}
HOOKS |= {"transform_array", "transform_table", "unadapted_copy", "weight_values"}
HOOKS |= {"input_dtypes", "with_categories_of", "call_on_array", "holds_rows"}
HOOKS |= {"transform_with", "transform_training_rows", "with_target_means"}
HOOKS |= {"input_arrays", "lookup_layers", "read_rows"}


def signature(function):
    given = inspect.signature(function).parameters.values()
    plain = [p.replace(annotation=p.empty) for p in given if p.name != "self"]
    return str(inspect.Signature(plain)).replace("'", '"')


def describe(name, value):
    if inspect.ismodule(value):
        for member in value.__all__:
            yield from describe(f"{name}.{member}", getattr(value, member))
    elif dataclasses.is_dataclass(value):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(value))
    else:
        yield name + signature(value)
        own = [c for c in getattr(value, "__mro__", ()) if c.__module__.startswith("keras_nntrf")]
        hooks = (
            HOOKS - {"fit"} if name.endswith(("Transformer", "Classifier", "Regressor")) else HOOKS
        )
        for member in sorted({m for kind in own for m in vars(kind) if m[0] != "_"} - hooks):
            found = getattr(value, member)
            if inspect.isroutine(found) and found.__module__.startswith("keras_nntrf"):
                yield f"{name}.{member}{signature(found)}"
            elif isinstance(found, property):
                yield f"{name}.{member}"


def public_api():
    return [line for n in [*nntrf.__all__, "plots"] for line in describe(n, getattr(nntrf, n))]


def test_names_and_signatures_are_pinned():
    assert public_api() == PINNED


def test_nothing_else_is_exported():
    assert sorted(dir(nntrf)) == sorted([*nntrf.__all__, "plots", "__version__"])


def test_the_reference_has_every_name_with_its_signature():
    reference = (ROOT / "docs/api.md").read_text("utf-8")
    for line in PINNED:
        name, bracket, arguments = line.replace(", **kwargs", "").partition("(")
        shown = name.split(".")[-1] + bracket + arguments
        assert f"`{shown}`" in reference, shown
