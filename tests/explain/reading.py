"""Reads numbers off a page in Chromium, and computes what they should be."""

import re
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np

import tformer


def numbers(page, selector):
    texts = " ".join(page.locator(selector).all_inner_texts()).replace("−", "-").replace("∞", "inf")
    return np.array(re.findall(r"-?(?:\d+\.\d+|inf)", texts), float)


def column(page, table, index):
    return numbers(page, f"#{table} tbody tr > :nth-child({index})")


def choose(page, group, value):
    page.check(f'[name="{group}"][value="{value}"]')


def softmax(scores):
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def close(shown, expected, digits=2):
    np.testing.assert_allclose(shown, expected, atol=0.6 * 10**-digits)


def check_steps(page, query, keys, values, scale, allowed, bias=0):
    scores = np.where(allowed, keys @ query * scale + bias, -np.inf)
    close(column(page, "arithmetic", 2), keys @ query)
    close(column(page, "arithmetic", 3), keys @ query * scale)
    close(numbers(page, "#arithmetic tbody td:nth-last-child(2)"), scores)
    close(numbers(page, "#arithmetic tbody td:last-child"), softmax(scores), 3)
    close(numbers(page, "#context p:nth-child(2)"), softmax(scores)[allowed], 3)
    close(numbers(page, "#context p:last-child"), (softmax(scores) @ values)[:4])
    close(numbers(page, "#offering tbody td:last-child"), values[:, :4].ravel())
    assert numbers(page, "#arithmetic tfoot") == [1]


def shown_weights(page):
    cells = page.locator("#map [data-row] rect")
    return np.array(
        cells.evaluate_all("all => all.map(x => x.getAttribute('fill-opacity'))"), float
    )


def run(model, *ids, config=None):
    inputs = model.params, config or model.config, *map(jnp.array, ids)
    return jax.device_get(tformer.capture(tformer.apply_model)(*inputs)[1])


def saved_svg(page):
    """The name and the root element of the file that "Save as SVG" gives."""
    with page.expect_download() as saving:
        page.click("#save")
    return saving.value.suggested_filename, ElementTree.parse(saving.value.path()).getroot()
