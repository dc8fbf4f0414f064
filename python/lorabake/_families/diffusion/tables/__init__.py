"""One table for each family of denoisers."""

from lorabake._families.diffusion.tables import flux, generic, hunyuan_video, lumina, qwen_image, sd3, unet, wan

# The first family with a marker wins, and the markers of later ones also occur in earlier ones.
FAMILIES = (
    generic.UNKNOWN_RELATIVE,
    sd3.SD3,
    flux.FLUX2,
    hunyuan_video.HUNYUAN_VIDEO,
    flux.CHROMA,
    flux.FLUX1,
    qwen_image.QWEN_IMAGE,
    lumina.Z_IMAGE,
    lumina.LUMINA2,
    wan.WAN,
    unet.SD1,
    unet.SD2,
    unet.SDXL,
    unet.ANY_UNET,
    generic.UNKNOWN,
)
