import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from fp8lab import compare

BROWSER = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
NAME = '</pre><img src=x onerror="alert(1)"><b>&amp;'
# The page has no script and allows none, so another page looks at it through a frame.
PROBE = """<iframe src="report.html" width="700" height="900"></iframe><script>
onload = () => {
  const page = frames[0].document, root = page.documentElement;
  const before = root.scrollHeight;
  page.querySelector("summary").click();
  document.body.textContent = JSON.stringify({
    widths: [...page.images].map(image => image.naturalWidth),
    headings: [...page.querySelectorAll("h1, h2")].map(heading => heading.textContent),
    unfolds: root.scrollHeight > before,
    fits: root.scrollWidth <= root.clientWidth,
    links: [...page.links].map(link => page.querySelector(link.hash).textContent),
    fetched: frames[0].performance.getEntriesByType("resource").length,
  });
};
</script>"""


@pytest.mark.skipif(BROWSER is None, reason="needs Chromium on PATH")
def test_the_page_stands_alone_in_a_browser(rng):
    exact = rng.standard_normal((40, 2, 8))
    actual = exact.copy()
    actual[35] = 0
    compare({NAME: actual}, {NAME: exact}, cu_seqlens=[0, 30, 40]).save("report")
    Path("report/report.html").rename("report.html")
    Path("probe.html").write_text(PROBE)
    flags = [
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
        *("--disable-background-networking", "--disable-component-update"),
        *("--allow-file-access-from-files", f"--user-data-dir={Path('profile').absolute()}"),
        *["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0),
    ]
    command = [BROWSER, *flags, "--dump-dom", Path("probe.html").absolute().as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    assert json.loads(html.unescape(re.search("<body>(.*)</body>", dom, re.S)[1])) == {
        "widths": [1300] * 3,
        "headings": ["FAULT", "Findings", "Tensors", NAME],
        "unfolds": True,
        "fits": True,
        "links": [NAME],
        "fetched": 0,
    }
