"""Remove from a recording what references explain, mains hum, or the noise around tones."""

from tapwise.tasks.cancel.result import Cancellation
lazy from tapwise.tasks.cancel.hum import remove_hum
lazy from tapwise.tasks.cancel.line_enhancer import enhance_lines
lazy from tapwise.tasks.cancel.task import cancel

__all__ = ["Cancellation", "cancel", "enhance_lines", "remove_hum"]
