"""The GPU back ends: Triton kernels, with optional flash-attn. They accumulate in float32."""
