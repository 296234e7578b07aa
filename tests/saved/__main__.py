import warnings

import jaxsplines as js
from jaxsplines._io.file_format import VERSION
from tests.saved import EVERY_KIND, FOLDER, write

warnings.simplefilter("ignore", js.FitWarning)
write(f"format-{VERSION}", EVERY_KIND)
print(f"Wrote format {VERSION}, with {len(EVERY_KIND)} kinds of result, to {FOLDER}")
