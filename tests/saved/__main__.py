import warnings

import jaxsplines as js
from jaxsplines._io.file_format import VERSION
from tests.saved import FOLDER, KINDS, MORE_KINDS, write

warnings.simplefilter("ignore", js.FitWarning)
write(f"format-{VERSION}", KINDS | MORE_KINDS)
print(f"Wrote format {VERSION}, with {len(KINDS | MORE_KINDS)} kinds of result, to {FOLDER}")
