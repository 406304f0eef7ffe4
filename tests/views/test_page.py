"""The agent's page, in Chromium."""

import contextlib
import urllib.request

import pytest
from playwright.sync_api import expect

from gputally.simulator.allocators import DevicePlugin
from gputally.simulator.hardware import A100, GIB, L40S
from gputally.simulator.pods import SimPod
from tests.support.agent import agent_in_thread
from tests.support.chromium import chromium
from tests.support.waiting import PATIENCE_SECONDS

pytestmark = pytest.mark.xdist_group("views")
expect.set_options(timeout=1000 * PATIENCE_SECONDS)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    with contextlib.closing(browser.new_page()) as page:
        page.set_default_timeout(1000 * PATIENCE_SECONDS)
        page.requested, errors = [], []
        page.on("request", lambda request: page.requested.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda said: "Security Policy" in said.text and errors.append(said.text))
        yield page
        assert errors == []


def widths(page, selector):
    """Of each match, as a share of its parent's."""
    script = "all => all.map(e => e.getBoundingClientRect().width / e.parentNode.clientWidth)"
    return page.eval_on_selector_all(selector, script)


def test_a_card_is_divided_by_pod_and_follows_changes(page, make_node, stack):
    node = make_node(L40S)
    plugin = DevicePlugin(node, replicas=4)
    hog = node.start_process(plugin.give(SimPod("a", "hog"), node.cards[0]), 20 * GIB, 50)
    node.start_process(plugin.give(SimPod("b", "sleeper"), node.cards[0]), 5 * GIB)
    running = stack.enter_context(contextlib.ExitStack())
    agent = running.enter_context(agent_in_thread(node))
    page.goto(agent.url)
    rows = page.locator(".card tbody tr")
    expect(rows).to_have_text(
        ["a/hogoverpython20.0 / 11.20.50 / 0.25", "b/sleeperidlepython5.0 / 11.20.00 / 0.25"]
    )
    size = 46068 / 1024
    assert widths(page, ".card .segment") == pytest.approx([20 / size, 5 / size], abs=0.005)
    expect(page.locator(".tenants tbody bdi")).to_have_text(["a", "b"])
    expect(page.locator(".node .tag.good")).to_have_text(["nvml up", "kubelet up", "apiserver up"])

    hog.memory = 38 * GIB
    node.publish()
    expect(rows.first).to_contain_text("38.0 / 11.2")
    expect(page.locator(".card .heading")).to_contain_text("nearly full")
    node.driver.init_error, node.driver.crash = 9, True
    node.publish()
    expect(page.locator(".node .tag.bad").first).to_have_text("nvml down")
    expect(rows.first).to_have_text("a/hog? / 11.2? / 0.25")
    running.close()
    expect(page.get_by_role("alert")).to_contain_text("out of date")
    assert set(page.requested) == {f"{agent.url}/", f"{agent.url}/api/v1/snapshot"}


def test_a_mig_card_is_divided_by_instance_and_unknown_is_not_idle(page, make_node, start_agent):
    node = make_node(A100)
    card = node.cards[0]
    instances = card.slice_into("1g.10gb", "2g.20gb", "3g.40gb")
    node.start_process(DevicePlugin(node).give(SimPod("a", "job"), card, instances[2]), GIB, 90)
    page.goto(start_agent(node, dcgm_url="").url)
    expect(page.locator(".instance")).to_have_text(["free 1g", "free 2g", "3g.40gb"])
    assert widths(page, ".instance") == pytest.approx([1 / 7, 2 / 7, 3 / 7], abs=0.005)
    expect(page.locator(".card tbody tr")).to_have_text("a/job3g.40gb · python1.0 / 39.5? / 0.43")
    expect(page.locator(".card")).to_contain_text("compute unknown")


def test_markup_stays_text_behind_a_prefix_in_light_and_dark(page, make_node, start_agent):
    node = make_node(L40S)
    user, name = '"><img src=x onerror="window.ran=1">', "<script>ran=1</"
    pod = SimPod("notebooks", "jupyter-x", annotations={"hub.jupyter.org/username": user})
    node.start_process(DevicePlugin(node).give(pod, node.cards[0]), GIB, name=name)
    agent = start_agent(node)
    prefix = f"{agent.url}/api/v1/namespaces/gputally/pods/agent:10180/proxy"

    def forward(route):
        with urllib.request.urlopen(route.request.url.replace(prefix, agent.url)) as answer:
            route.fulfill(body=answer.read(), headers=dict(answer.headers))

    page.route(f"{prefix}/**", forward)
    response = page.goto(f"{prefix}/")
    expect(page.locator(".details")).to_have_text(f"{user} · {name}")
    assert page.locator("main img, main script").count() == 0
    assert page.evaluate("window.ran") is None
    assert all(url.startswith(prefix) for url in page.requested)
    assert "default-src 'none'" in response.headers["content-security-policy"]

    def brightness(scheme, of):
        page.emulate_media(color_scheme=scheme)
        return int(page.evaluate(f"getComputedStyle(document.body).{of}")[4:].split(",")[0])

    assert brightness("light", "backgroundColor") > 200 > 50 > brightness("light", "color")
    assert brightness("dark", "backgroundColor") < 50 < 200 < brightness("dark", "color")
    page.set_viewport_size({"width": 375, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
