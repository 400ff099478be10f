"""Which engines load which architectures. An engine's own refusals of a scheme come on top.

An architecture that is not listed for an engine is "not known". tests/engines holds the lists of
transformers, vLLM and llama.cpp to their real loaders. Those of SGLang and TensorRT-LLM are from
their source.
"""

from fpqcli.families.family import Family

_IN_TRANSFORMERS = """
    afmoe apertus apertus1p5_text arcee aria_text axk1 bamba bart beam bert bert-generation
    big_bird bigbird_pegasus biogpt bitnet blenderbot blenderbot-small bloom codegen cohere cohere2
    cohere2_moe cpmant cwm deepseek_v2 deepseek_v3 diffllama doge electra ernie ernie4_5
    ernie4_5_moe exaone exaone4 exaone_moe falcon_h1 flex_olmo flint fuyu gemma gemma2 gemma3
    gemma3_text gemma4_text git glm glm4 glm4_moe glm4_moe_lite glm_moe_dsa got_ocr2 gpt_neo
    gpt_neox gpt_neox_japanese gptj granite granite_swa helium hunyuan_v1_dense hunyuan_v1_moe
    hy_v3 hyperclovax inkling_text internlm3 iquestcoder jais2 jamba kolibri1 laguna lfm2 lfm3
    llama llama4 llama4_text longcat_flash marian mbart megatron-bert mellum minicpm3 minicpm5_moe
    minimax minimax_m2 minimax_m3_vl_text ministral ministral3 mistral mixtral moshi
    moss_transcribe_diarize mpt mvp nemotron olmo olmo2 olmo3 olmoe opt pegasus persimmon phi phi3
    phimoe plbart prophetnet qwen2 qwen2_moe qwen3 qwen3_5 qwen3_5_moe qwen3_5_moe_text
    qwen3_5_text qwen3_moe qwen3_next qwen4 qwen4_exp qwen4_moe qwen4_moe_text qwen4_text rembert
    roc_bert roformer sarvam_mla sarvam_moe seed_oss smollm3 solar_open stablelm starcoder2 trocr
    vaultgemma whisper xglm xlm youtu
"""
#: These read a layer's `weight` themselves, which packed FP4 does not have.
_READ_WEIGHTS = "falcon falcon_mamba gpt_bigcode mamba nanochat olmo_hybrid recurrent_gemma rwkv"
#: transformers renames or ties their layers, and then loads them wrongly.
_MISREAD = """
    camembert ctrl data2vec-text deepseek_v4 ergo jetmoe modernbert-decoder param2moe roberta
    roberta-prelayernorm xlm-roberta xlm-roberta-xl
"""
_IN_VLLM = """
    deepseek_v3 gemma2 gemma3_text glm4 glm4_moe gpt_neox gpt_oss granite granitemoe llama
    llama4_text mistral mixtral olmo_hybrid phi3 qwen2 qwen2_moe qwen3 qwen3_moe
"""

FAMILIES = [
    Family(f"{_IN_TRANSFORMERS} gpt_oss", loaded_by=("transformers",)),
    Family(_READ_WEIGHTS, loaded_by=("transformers:fp8",)),
    Family(f"{_READ_WEIGHTS} t5 mt5", refused_by=("transformers:fp4",)),
    Family(_MISREAD, refused_by=("transformers",)),
    Family(_IN_VLLM, loaded_by=("vllm",)),
    Family("deepseek_v3 glm4_moe gpt_oss mixtral qwen2_moe qwen3_moe", loaded_by=("sglang",)),
    Family("llama mistral qwen2 qwen3", loaded_by=("sglang", "trtllm")),
    Family("llama mistral qwen3", loaded_by=("llama.cpp",)),
    # Older builds load Qwen2 in NVFP4 with no error, and leave out its tensor scales.
    Family("qwen2", loaded_by=("llama.cpp:fp8",)),
]
