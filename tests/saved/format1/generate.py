"""Write corpus.json.xz: a format-1 file of each case, with the answers that 0.1.0 gave.

Run it with hatmatrix 0.1.0 on the path: python -m tests.saved.format1.generate
"""

import json
import lzma
import tempfile
from pathlib import Path

import hatmatrix as hm
from tests.saved.format1.cases import CASES, collect_answers

if __name__ == "__main__":
    assert hm.__version__ == "0.1.0"
    corpus = {}
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.json")
        for name, (function, arguments, options, new) in CASES.items():
            fit = getattr(hm, function)(*arguments, **options)
            fit.save(path)
            try:
                fit = hm.load(path)
            except hm.HatmatrixError as error:
                print(f"0.1.0 cannot load {name}: {error}")
                fit = fit.detached()
            answers = collect_answers(fit, new)
            corpus[name] = {"file": path.read_text(), "answers": answers, "notes": fit.notes}
    content = lzma.compress(json.dumps(corpus).encode())
    Path(__file__).with_name("corpus.json.xz").write_bytes(content)
