#include "server/api_error.h"

#include <new>

#include "session/field.h"

namespace bitmill::server {

ApiError ApiError::current() {
  try {
    throw;
  } catch (const ApiError& error) {
    return error;
  } catch (const FieldError& error) {
    return {400, error.what(), error.field, error.code};
  } catch (const Error& error) {
    const bool is_ours = error.kind() != ErrorKind::invalid_argument && error.kind() != ErrorKind::unsupported;
    return {is_ours ? 500 : 400, error.what()};
  } catch (const std::bad_alloc&) {
    return {500, "the host is out of memory"};
  } catch (const std::exception& error) {
    return {500, error.what()};
  }
}

}  // namespace bitmill::server
