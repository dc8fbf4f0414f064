/* Merges one file to another through the installed library. Usage: consumer MODEL ADAPTER OUTPUT */

#include <lorabake.h>
#include <stdio.h>

int main(int argc, char** argv) {
  if (argc != 4) return 2;
  lorabake_model* model = NULL;
  lorabake_adapter* adapter = NULL;
  lorabake_merge* merge = NULL;

  lorabake_status status = lorabake_model_open(argv[1], NULL, &model);
  if (status == LORABAKE_OK) status = lorabake_adapter_open(argv[2], &adapter);
  const lorabake_use use = {adapter, 0.8f};
  if (status == LORABAKE_OK) status = lorabake_merge_create(model, &use, 1, NULL, &merge);
  if (status == LORABAKE_OK) status = lorabake_merge_write(merge, argv[3], false, NULL);
  if (status != LORABAKE_OK) fprintf(stderr, "%s\n", lorabake_last_error());

  lorabake_merge_free(merge);
  lorabake_adapter_free(adapter);
  lorabake_model_free(model);
  return status != LORABAKE_OK;
}
