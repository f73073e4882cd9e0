"""Runs WanGP's INT8, ConvRot and FP8 layers on bitroof."""

from shared.utils.plugins import WAN2GPPlugin

from bitroof.hosts import wangp


class BitroofPlugin(WAN2GPPlugin):
    def setup_ui(self) -> None:
        wangp.install()
        self.request_global("server_config")

    def post_ui_setup(self, components: dict[str, object]) -> dict[str, object]:
        """WanGP's "Int8 Kernels" setting is the user's request for quantized activations."""
        wangp.install("int8" if self.server_config.get("enable_int8_kernels") else "float")
        return {}
