// Checks for the programs that tests/python/test_c_library.py builds.

#include <kernym.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define EXPECT(condition)                                                                \
  do {                                                                                   \
    if (!(condition)) {                                                                  \
      fprintf(stderr, "%s:%d: %s; the last error is: %s\n", __FILE__, __LINE__, #condition, \
              kernym_last_error());                                                      \
      exit(1);                                                                           \
    }                                                                                    \
  } while (0)

#define OK(call) EXPECT((call) == KERNYM_OK)
#define FAILS(call, status, words) EXPECT((call) == (status) && strstr(kernym_last_error(), words))
#define REFUSED(call, words) FAILS(call, KERNYM_INVALID_ARGUMENT, words)
