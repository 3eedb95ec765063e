"""The equations of Qwen4Exp."""
