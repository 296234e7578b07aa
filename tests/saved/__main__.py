import json
import warnings

import jax
import numpy as np

import jaxsplines as js
from jaxsplines._io.file_format import VERSION
from tests.saved import FOLDER, KINDS, answers, schema

jax.config.update("jax_enable_x64", True)
warnings.simplefilter("ignore", js.FitWarning)
results = {kind: make() for kind, make in KINDS.items()}
js.save(FOLDER / f"format-{VERSION}.npz", results, compact=False)
record = schema() | {
    "answers": {
        kind: {name: np.asarray(value).tolist() for name, value in answers(result).items()}
        for kind, result in results.items()
    }
}
sections = (
    f'"{section}": {{\n'
    + ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    + "\n}"
    for section, entries in record.items()
)
(FOLDER / f"format-{VERSION}.json").write_text("{\n" + ",\n".join(sections) + "\n}\n")
print(f"Wrote format {VERSION}, with {len(results)} kinds of result, to {FOLDER}")
