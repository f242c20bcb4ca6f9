// In place of the header that `rapt plugin` writes, so that the linter can read the plug-ins.
#define RAPT_PLUGIN_NAME "vendor"
#define RAPT_PLUGIN_DECLARATION RAPT_MLU, 16, 1, 6, 256, 1, "nothing"
#define RAPT_LIBRARY "library.so"
#define RAPT_C10_BYTES 1
#define RAPT_MHA_VARLEN_FWD_SYMBOL "symbol"
#define RAPT_MHA_VARLEN_FWD_PARAMETERS at::Tensor &
#define RAPT_MHA_VARLEN_FWD_ARGUMENTS a.q
