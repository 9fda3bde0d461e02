#ifndef FUSEJIT_ATEN_OBJECT_H
#define FUSEJIT_ATEN_OBJECT_H

struct _object;  // Python's PyObject.

namespace fusejit::python {

/// A counted reference to a Python object, or to none.
class Object {
 public:
  Object() = default;
  Object(const Object& other);
  Object(Object&& other) noexcept;
  Object& operator=(Object other) noexcept;
  ~Object();

  /// Takes over a new reference. For a null one, throws the exception that Python has raised.
  static Object steal(_object* object);
  static Object borrow(_object* object);

  _object* get() const { return object_; }
  _object* release();

 private:
  _object* object_ = nullptr;
};

}  // namespace fusejit::python

#endif
