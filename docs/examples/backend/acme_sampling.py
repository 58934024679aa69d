"""A complete third-party backend. It implements one op, and the others fall back to `eager`."""

import torch

import portable_sampling as ps


def apply_temperature(logits, slots, temperature):
    # A slot outside the table is padding. Nothing on the device can raise, so it must never become an address.
    live = (slots >= 0) & (slots < len(temperature))
    row_temperature = temperature[slots.clamp(0, len(temperature) - 1)]
    scales = live & (row_temperature >= 1e-5) & (row_temperature != 1)

    # NaN counts as -inf, and +inf as the largest float32. A row that would overflow is shifted first.
    values = logits.float().nan_to_num(nan=-torch.inf, neginf=-torch.inf)
    divisor, best = row_temperature.clamp(max=1e30)[:, None], values.amax(1, keepdim=True)
    overflows = (best.abs() > divisor * torch.finfo(logits.dtype).max) & (best > -torch.inf)
    divided = (values - best.masked_fill(~overflows, 0)) / divisor

    # Indexing with `scales` would make the host wait for the device. Rows that are left alone keep their bits.
    logits.copy_(torch.where(scales[:, None], divided.to(logits.dtype), logits))


class Acme(ps.Backend):
    name = "acme"

    def unavailable(self, device):
        if device.type != "cpu":
            return "it runs on a CPU only: pass device='cpu'"
        return None

    def implementations(self, device):
        return {"apply_temperature": apply_temperature}
