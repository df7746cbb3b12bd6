import base64
import io
import random

import PIL.Image
import pytest

from capgraph import events, tool
from capgraph.core.messages import ToolResult
from capgraph.wire.images import fit_image
from tests.providers.talking import failure, talk
from tests.support.images import image, picture
from tests.support.models import FORMATS, Fault, call
from tests.support.runs import running
from tests.wire.world import Talk, World

LOOK = call("Read", file_path="a.png")


def noise(side, format):
    data = io.BytesIO()
    PIL.Image.frombytes("RGB", (side, side), random.Random(0).randbytes(3 * side * side)).save(data, format)
    return data.getvalue()


@pytest.mark.parametrize("format", FORMATS)
async def test_a_tall_screenshot_is_scaled_and_the_model_is_told(project, format):
    project.write("a.png", picture((50, 9000)))
    last = (await talk(project, [LOOK, "Seen."], format)).model.requests[-1]
    assert (last.image_sizes, "scaled from 50x9000 to 11x2000" in last.text) == ([(11, 2000)], True)


async def test_a_photograph_over_the_size_limit_is_read(project):
    project.write("a.png", noise(1200, "PNG"))
    assert (await talk(project, [LOOK, "Seen."])).model.requests[-1].image_sizes == [(1200, 1200)]


@pytest.mark.parametrize(("format", "mode"), [("PNG", "I;16"), ("TIFF", "I;16B")])
def test_sixteen_bit_grey_keeps_its_shade(format, mode):
    fitted, _ = fit_image(image(picture((3000, 4), format, mode, 0x4040)))
    assert PIL.Image.open(io.BytesIO(base64.b64decode(fitted.data))).getpixel((0, 0)) == (64, 64, 64)


SHOWN = {
    "a PNG labelled JPEG": lambda: image(picture(), "image/jpeg"),
    "an unknown label": lambda: image(picture(format="WEBP"), "application/octet-stream"),
    "a bitmap": lambda: image(picture(format="BMP"), "image/bmp"),
    "16-bit grey": lambda: image(picture((3000, 4), "TIFF", "I;16"), "image/tiff"),
    "CMYK": lambda: image(picture((4, 9000), "JPEG", "CMYK"), "image/jpeg"),
    "an animation": lambda: image(
        picture(format="GIF", append_images=[PIL.Image.new("RGB", (16, 16), "red")], save_all=True)
    ),
}
LEFT_OUT = {
    "cut short": lambda: image(noise(64, "PNG")[:2000]),
    "no image at all": lambda: image(b"<svg/>", "image/svg+xml"),
    "PostScript": lambda: image(picture(format="EPS")),
    "a bomb": lambda: image(picture((9000, 9000), mode="1")),
}


@pytest.mark.parametrize("kind", [*SHOWN, *LEFT_OUT])
def test_any_image_is_fitted_or_replaced_by_a_note(kind):
    conversation = Talk("reference", World())
    conversation.use(result=ToolResult(((SHOWN | LEFT_OUT)[kind](),)))
    request = conversation.use()
    assert (request.images, "was left out" in request.text) == ((1, False) if kind in SHOWN else (0, True))


@pytest.mark.parametrize("kind", ["reference", "client-search", "append"])
def test_the_oldest_images_make_way_and_the_cache_breaks_rarely(kind):
    conversation, breaks = Talk(kind, World()), 0
    for _ in range(6):
        conversation.use(result=ToolResult((image(),) * 30))
        breaks += bool(conversation.broke)
    assert (conversation.use().images, breaks) == (50, 1)
    assert conversation.restored().prepare(conversation.graph).body == conversation.prepare().body


def test_images_do_not_take_a_request_over_its_size_limit():
    conversation = Talk("reference", World())
    conversation.use(result=ToolResult((image(noise(1000, "PNG")),) * 9))
    assert 0 < conversation.use().images < 9
    assert len(conversation.request.raw) < 20e6


@pytest.mark.parametrize(
    "refusal",
    [
        Fault(400, "messages[3]: unknown variant `image_url`, expected `text`"),
        Fault(400, "Param Incorrect"),
        failure(404, {"error": {"message": "No endpoints found that support image input", "code": 404}}),
        Fault(500, "image input is not supported - hint: you may need to provide the mmproj"),
    ],
)
async def test_a_model_that_reads_only_text_goes_on_and_another_model_gets_the_image_back(project, refusal):
    def script(request):
        if request.images and request.model == "local-model":
            return refusal
        return "Done." if request.turn else LOOK

    project.write("a.png", picture())
    async with running(project, script, format="openai-chat") as run:
        assert (await run()).text == "Done."
        assert "sent again without 1 image" in run.of(events.Warned)[0].message
        await run.agent.aclose()
        run.agent = await run.session.resume(run.agent.conversation_id)
        await run("More.")
        await run("And now?", model="sighted")
    assert [request.images for request in run.model.requests] == [0, 1, 0, 0, 1]


async def test_one_refused_image_does_not_cost_the_others(project):
    @tool
    def shot(side: int) -> ToolResult:
        """Takes a screenshot."""
        return ToolResult((image(picture((side, side))),))

    def script(request):
        if (2, 2) in request.image_sizes:
            return Fault(400, "The image length and width do not meet the model restrictions.")
        return [call("shot", side=16), call("shot", side=2), "Done."][request.turn]

    async with running(project, script, tools=[shot], mode="bypassPermissions") as run:
        assert (await run()).text == "Done."
    assert (run.model.requests[-1].image_sizes, run.model.requests[-1].thinking) == ([(16, 16)], 2)


async def test_config_can_say_that_a_model_takes_no_images(project):
    project.write("a.png", picture())
    project.write("capgraph.toml", '[model.abilities."local-*"]\nmax_images = 0')
    assert (await talk(project, [LOOK, "Done."], "openai-chat")).model.requests[-1].images == 0
