model: swin_small_patch4_window7_224
model_args:
- window_size=2
- patch_size=4
- embed_dim=8
- depths=[2,2]
- num_heads=[1,2]
image_size: 16
position_bias: mlp
mlp_out_bias: false
experts: 2
moe_blocks:
- '0.1'
- '1.1'
top_k: 1
router: linear
normalize_gates: false
