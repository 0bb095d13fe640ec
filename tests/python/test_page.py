"""The chat page, in headless Chromium. HEXPERT_SCREENSHOTS names a folder for pictures of it."""

import contextlib
import json
import os
import re
import shutil
from pathlib import Path

import pytest
from chat_support import says
from conftest import unavailable
from families import FAMILIES
from playwright.sync_api import expect, sync_playwright
from serving import CHAT, as_pieces, serving, write_scripted_model

pytestmark = pytest.mark.slow
expect.set_options(timeout=120_000)

PHONE = {"viewport": {"width": 360, "height": 700}, "is_mobile": True, "has_touch": True}
CODE = 'if a < b:\n    print("<b>é</b>")'
HTML = "<img src=/x onerror=alert(1)><script>alert(1)</script>&amp;"
REPLY = f"""<think>
They want **all** of it.
</think>

## Title
Some **bold** and `code`. {HTML}

```python
{CODE}
```
1. [a link](http://127.0.0.1/a)
   - [none](javascript:alert(1)) ![picture](http://127.0.0.1/b.png)

| a | b |
|---|--:|
| {"wide " * 5} | {"w" * 80} |"""


@pytest.fixture(scope="module")
def browser():
    """Names under .test lead to this machine, and no others resolve."""
    program = shutil.which("chromium")
    if not program:
        unavailable("no chromium: `scripts/packages.sh browser` installs it")
    names = "MAP *.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    options = [f"--host-resolver-rules={names}", "--no-proxy-server"]
    options += ["--disable-gpu", "--disable-software-rasterizer"]  # or it emulates a GPU
    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=program, args=options)
        yield launched
        launched.close()


@pytest.fixture(scope="module")
def scripted(hexpert, tmp_path_factory):
    """It answers "all" with REPLY, and anything else without end."""
    path = tmp_path_factory.mktemp("scripted") / "scripted.gguf"
    template = FAMILIES["qwen3"][1] + "{{ '@all@' if messages[-1].content == 'all' else 'x' }}"
    write_scripted_model(path, {"all": as_pieces(REPLY)}, template)
    with serving(hexpert, path, "--ctx", 1 << 20) as server:
        yield server


@contextlib.contextmanager
def visiting(browser, server, **options):
    """The page must raise no error, break no rule of its policy, and ask no other site."""
    url = f"http://127.0.0.1:{server.port}/"
    faults = []
    permissions = ["clipboard-read", "clipboard-write"]
    with browser.new_context(locale="en-US", permissions=permissions, **options) as context:
        context.set_default_timeout(120_000)
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
        page.on("request", lambda asked: asked.url.startswith(url) or faults.append(asked.url))
        page.goto(url)
        yield page
    assert not faults


def send(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")


def finished_reply(page, index=0):
    reply = page.locator(".reply").nth(index)
    expect(reply).to_have_attribute("aria-busy", "false")
    return reply


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def clipboard(page):
    return page.evaluate("navigator.clipboard.readText()")


def photograph(page, name):
    if folder := os.environ.get("HEXPERT_SCREENSHOTS"):
        page.screenshot(path=Path(folder) / f"{name}.png")


def test_a_conversation_with_a_real_model(hexpert, browser, smollm):
    system = "Answer in one short sentence."
    options = ["--ctx", 128, "--api-key", "sesame", "--name", "SmolLM2"]
    with serving(hexpert, smollm, *options) as server, visiting(browser, server) as page:

        def check_reply(index, *turns):
            """The page shows what the API gives for these turns, which it adds to."""
            reply = finished_reply(page, index)
            messages = [says("system", system), *turns]
            right = server.client("sesame").chat.completions.create(
                model="", messages=messages, temperature=0
            )
            text, usage = right.choices[0].message.content, right.usage
            expect(reply.locator(".content")).to_have_text(text)
            figures = rf"^\d+\.\d tokens/s · {usage.completion_tokens} tokens$"
            expect(reply.locator(".figures")).to_have_text(re.compile(figures))
            expect(page.locator("#context")).to_have_text(f"{usage.total_tokens} / 128 tokens")
            return [*turns, says("assistant", text)]

        for key in ("wrong", "sesame"):
            expect(page.get_by_text("The API key is wrong or missing.")).to_be_visible()
            page.get_by_label("API key").fill(key)
            page.get_by_label("System prompt").fill(system)
            page.get_by_label("Temperature").fill("0")
            photograph(page, "settings")
            page.keyboard.press("Enter")
        expect(page.get_by_role("heading", level=1)).to_have_text("SmolLM2")

        send(page, "What is the capital of France?")
        turns = check_reply(0, says("user", "What is the capital of France?"))
        send(page, "And of Spain?")
        check_reply(1, *turns, says("user", "And of Spain?"))
        page.keyboard.press("ArrowUp")
        page.get_by_label("Edited message").fill("What is the capital of Italy?")
        page.keyboard.press("Enter")
        turns = check_reply(1, *turns, says("user", "What is the capital of Italy?"))
        assert "Paris" in turns[1]["content"] and "Rome" in turns[3]["content"]

        page.reload()
        with page.expect_request(f"**{CHAT}") as asked:
            button(page, "Regenerate").last.click()
        assert len(asked.value.post_data_json["messages"]) == 4
        check_reply(1, *turns[:3])
        send(page, "word " * 200)
        expect(finished_reply(page, 2)).to_contain_text("maximum context length is 128")


def test_a_reply_is_markdown_and_stays_text(browser, scripted):
    with visiting(browser, scripted) as page:
        photograph(page, "empty")
        send(page, "all")
        reply = finished_reply(page)
        expect(reply.get_by_text("They want")).to_be_hidden()
        reply.get_by_text("Reasoning").click()
        expect(reply.get_by_text("They want")).to_be_visible()
        expect(reply.get_by_role("heading")).to_have_text("Title")
        expect(reply).to_contain_text(HTML)
        expect(reply.locator("img, script, b")).to_have_count(0)
        expect(reply.get_by_role("link")).to_have_text(["a link", "picture"])
        photograph(page, "desktop")
        page.evaluate("() => { setTimeout = (run) => (window.timeOut = run) }")
        for within, text in [("figure", CODE), (".tools", REPLY.partition("</think>\n\n")[2])]:
            button(reply.locator(within), "Copy").click()
            expect(button(reply.locator(within), "Copied")).to_be_visible()
            assert clipboard(page) == text
            page.evaluate("timeOut()")
        page.evaluate("delete Navigator.prototype.clipboard")  # as over plain HTTP from elsewhere
        button(reply.locator("figure"), "Copy").click()
        page.reload()
        assert clipboard(page) == CODE


RENDER = """async (texts) => {
    const { renderMarkdown } = await import("./page/markdown.js");
    return texts.map((text) => {
        const parent = document.createElement("div");
        parent.append(...renderMarkdown(text));
        return parent.innerHTML.replace(/ (title|target|rel|class)="[^"]*"/g, "");
    });
}"""
MARKDOWN = {
    "a\r\nb\n\nc": "<p>a\nb</p><p>c</p>",
    "*a* **b** ***c*** ~~d~~": "<p><em>a</em> <strong>b</strong> <strong><em>c</em></strong> "
    "<del>d</del></p>",
    "**a *b*** *c **d** e*": "<p><strong>a <em>b</em></strong> <em>c <strong>d</strong> e</em></p>",
    "a_b_c 2 * 3 * 4 2*3*4 \\*a\\* **open": "<p>a_b_c 2 * 3 * 4 2*3*4 *a* **open</p>",
    "`*a*` `` ` ``": "<p><code>*a*</code> <code>`</code></p>",
    "See http://a.test/b_c_d.": '<p>See <a href="http://a.test/b_c_d">http://a.test/b_c_d</a>.</p>',
    "[a](http://a.test/b(c))": '<p><a href="http://a.test/b(c)">a</a></p>',
    "[a](data:text/html,b) [c](/health)": "<p>[a](data:text/html,b) [c](/health)</p>",
    "> a\n> - b\n---": "<blockquote><p>a</p><ul><li><p>b</p></li></ul></blockquote><hr>",
    "3. a\n\n4. b\n  * c\nd": '<ol start="3"><li><p>a</p></li><li><p>b</p>'
    "<ul><li><p>c</p></li></ul></li></ol><p>d</p>",
    "a|b\n-|-\nc\\|d|e": "<div><table><thead><tr><th>a</th><th>b</th></tr></thead><tbody><tr>"
    "<td>c|d</td><td>e</td></tr></tbody></table></div>",
}


def test_markdown(browser, scripted):
    with visiting(browser, scripted) as page:
        assert page.evaluate(RENDER, list(MARKDOWN)) == list(MARKDOWN.values())
        fenced = ["````\n```\n*a*\n````\nb", "- a\n  ```\n  ```\n  *a*", "```c\n*a*"]
        assert [
            re.search("<code>(.*)</code>", html, re.S)[1] for html in page.evaluate(RENDER, fenced)
        ] == ["```\n*a*", "", "*a*"]
        cut = [REPLY[:end] + "§" for end in range(len(REPLY))]
        stuck = [unit * 5000 + "§" for unit in ("> ", "- ", "*a ", "[", "`", "[a](", "|", "_a\n")]
        assert all("§" in html for html in page.evaluate(RENDER, cut + stuck))


def test_stopping_and_keeping_conversations(browser, scripted):
    with visiting(browser, scripted) as page:
        page.on("dialog", lambda question: question.accept())
        foreign = {"hexpert.v2.conversation.a": "{}", "hexpert.v1.conversation.b": "{"}
        page.evaluate("(items) => Object.assign(localStorage, items)", foreign)
        send(page, HTML)
        expect(page.locator(".reply .content")).to_contain_text("xxx")
        expect(page.locator(".figures")).to_contain_text("tokens/s")
        page.keyboard.press("Escape")
        expect(finished_reply(page)).to_contain_text("Stopped")
        scripted.wait_for("requests_running", lambda count: count == 0)
        stopped = page.locator(".reply .content").text_content()

        page.keyboard.press("Control+Shift+O")
        page.keyboard.type("a")
        page.keyboard.press("Shift+Enter")
        page.keyboard.type("b\n")
        button(page, "Stop").click()
        assert page.locator(".question .content").text_content() == "a\nb"
        page.reload()
        links = page.get_by_role("navigation").get_by_role("link")
        expect(links).to_have_text(["a b", HTML])
        links.last.click()
        expect(page.locator("article .content")).to_have_text([HTML, stopped])
        button(page, f"Delete {HTML}").click()
        expect(links).to_have_text(["a b"])
        expect(page.get_by_text("Ask anything")).to_be_visible()
        stored = page.evaluate("({...localStorage})")
        assert len(stored) == 3 and foreign.items() <= stored.items()


def test_what_the_first_version_stored_opens_and_is_not_lost(browser, scripted):
    reply = says("assistant", "Yes", reasoning="Hm", finish="stop", speed=12.5)
    reply["usage"] = {"completion_tokens": 3, "total_tokens": 9}
    stored = json.dumps({"id": "a", "updated": 1, "messages": [says("user", "Hi"), reply]})
    with visiting(browser, scripted) as page:
        page.evaluate("(text) => localStorage.setItem('hexpert.v1.conversation.a', text)", stored)
        page.reload()
        page.get_by_role("link", name="Hi").click()
        expect(finished_reply(page)).to_contain_text(re.compile("Hm.*Yes.*12.5 tokens/s · 3"))

        page.route(f"**{CHAT}", lambda route: route.abort(), times=1)
        button(page, "Regenerate").click()
        expect(page.get_by_role("alert")).to_have_text("The server can't be reached.")
        expect(page.locator("article .content")).to_have_text(["Hi", "Yes"])
        kept = json.loads(page.evaluate("localStorage['hexpert.v1.conversation.a']"))
        assert kept["messages"][1] == reply

        kept["messages"][0]["content"] = "From another tab"
        newer = json.dumps(kept | {"updated": kept["updated"] + 1})
        page.evaluate("(text) => localStorage.setItem('hexpert.v1.conversation.a', text)", newer)
        page.evaluate("dispatchEvent(new Event('pageshow'))")
        expect(page.locator("article .content")).to_have_text(["From another tab", "Yes"])

        page.evaluate("() => { Storage.prototype.setItem = () => { throw Error('full') } }")
        send(page, "all")
        expect(finished_reply(page, 1)).to_contain_text("Title")
        expect(page.get_by_role("alert")).to_contain_text("could not be saved")


def test_on_a_phone_in_the_dark(browser, scripted):
    with visiting(browser, scripted, color_scheme="dark", **PHONE) as page:
        send(page, "all")
        expect(page.locator("article")).to_have_count(0)  # there, Enter starts a line
        page.keyboard.press("Backspace")
        button(page, "Send").tap()
        finished_reply(page)
        photograph(page, "phone")
        widths = "[document.body, scroller].map((box) => box.scrollWidth)"
        assert page.evaluate(widths) == [360, 360]
        background = page.evaluate("getComputedStyle(document.body).backgroundColor")
        assert max(map(int, re.findall(r"\d+", background))) < 64
        expect(button(page, "New chat")).to_be_hidden()
        button(page, "Chats").tap()
        photograph(page, "drawer")
        button(page, "New chat").tap()
        expect(page.get_by_text("Ask anything")).to_be_visible()
        expect(button(page, "New chat")).to_be_hidden()


def test_another_site_is_refused_though_its_name_leads_here(browser, scripted):
    post = (
        "(url) => fetch(url, {method: 'POST', body: '{\"prompt\": \"a\"}'}).then((r) => r.status)"
    )
    with browser.new_context() as context:
        page = context.new_page()
        for host, status in [("127.0.0.1", 200), ("other.test", 403)]:
            assert page.goto(f"http://{host}:{scripted.port}/").status == status
            assert page.evaluate(post, "/v1/completions") == status
