"""The HTML report in a real browser."""

import shutil
from pathlib import Path

import pytest

from tests.support import create_data_loader, create_learnable_images, train_network
from usmm_lightning import transfer_report

NAME = "<script>document.title='changed'</script>_a_very_long_model_name_without_any_spaces_in_it"


@pytest.mark.parametrize("width", [1280, 360])
def test_page_leads_with_the_headline_and_fits_the_window(width):
    sync_api = pytest.importorskip("playwright.sync_api", reason="needs the browser dependency group")
    if not (executable := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH")
    report = transfer_report(
        create_data_loader(*create_learnable_images(40), batch_size=40),
        surrogates=[train_network()],
        victims={NAME: train_network(1)},
        attack="fgsm",
    )
    report.save("report.html")
    with sync_api.sync_playwright() as playwright, playwright.chromium.launch(executable_path=executable) as browser:
        page, requests = browser.new_page(viewport={"width": width, "height": 720}), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(url := Path("report.html").absolute().as_uri())
        headline = page.locator(".headline")
        assert f"{report.headlines[0].robust_accuracy:.1%} worst-case accuracy" in headline.inner_text()
        assert NAME in headline.inner_text()
        assert page.title() == "Transfer report"
        selectors = ".headline", ".failed", "text=Weakest classes", ".example", "text=Each attack and surrogate"
        tops = [page.locator(selector).first.bounding_box()["y"] for selector in selectors]
        assert tops == sorted(tops)
        assert tops[1] < 720
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert [request for request in requests if not request.startswith("data:")] == [url]
