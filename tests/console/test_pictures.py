"""Pictures in the playground."""

from base64 import b64encode

from playwright.sync_api import expect

from bench import servers
from tests.console.driving import KEY, answered, click, forgive, say
from tests.tiny import seeing

GIVE = """(node, [kind, data]) => {
  const transfer = new DataTransfer();
  const bytes = Uint8Array.from(atob(data), (character) => character.charCodeAt(0));
  transfer.items.add(new File([bytes], "a.png", { type: "image/png" }));
  const options = { bubbles: true, cancelable: true, clipboardData: transfer, dataTransfer: transfer };
  node.dispatchEvent(kind === "paste" ? new ClipboardEvent(kind, options) : new DragEvent(kind, options));
}"""


def test_a_pasted_dropped_or_chosen_picture_reaches_the_model(visit, tiny_model, errors):
    file = seeing.file_of(seeing.picture(40, 40))
    with servers.cism(tiny_model("gemma3-sees"), "--threads", 1, CISM_API_KEY=KEY) as server:
        page = visit(server)
        page.get_by_label("Max tokens").fill("4")
        prompt, waiting = page.get_by_label("Prompt", exact=True), page.locator("#pictures img")
        for kind in ("paste", "drop"):
            prompt.evaluate(GIVE, [kind, b64encode(file).decode()])
        with page.expect_file_chooser() as chooser:
            click(page, "Add a picture")
        chooser.value.set_files({"name": "b.png", "mimeType": "image/png", "buffer": file})
        expect(waiting).to_have_count(3)
        click(page, "Remove picture 2")
        tokens = int(
            answered(page, "What?").locator("footer").inner_text().split(" tokens in")[0].split()[-1]
        )
        assert 2 * 49 < tokens < 3 * 49
        expect(waiting).to_have_count(0)
        page.reload()
        expect(page.locator(".turn.user img")).to_have_count(2)
        expect(page.locator("#health")).to_have_text("Ready")

        prompt.evaluate(GIVE, ["paste", b64encode(file[:200]).decode()])
        expect(waiting).to_have_count(1)
        expect(say(page, "And this?")).to_contain_text("damaged")
        expect(waiting).to_have_count(1)
    forgive(errors, "400", "ERR_CONNECTION")
