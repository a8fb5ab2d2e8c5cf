"""llama.cpp's chat layer. A template is a program, so only the sandbox's process imports this."""

cimport cython
from libcpp cimport bool as cbool
from libcpp.string cimport string


cdef extern from "chat.hpp":
    cppclass common_chat_templates:
        pass
    cppclass common_chat_templates_ptr:
        common_chat_templates *get()
    cppclass common_chat_params:
        pass
    cppclass common_json:
        string dump() except +
    common_json common_chat_templates_get_caps(const common_chat_templates *) except +

cdef extern from "chat.hpp" namespace "dflash":
    common_chat_templates_ptr read_template(const string &, const string &, const string &) except +
    common_chat_params apply_template(const common_chat_templates *, const string &) except +
    string describe(const common_chat_params &, cbool) except +
    string parse_reply(const common_chat_params &, const string &, cbool) except +


@cython.final
cdef class Template:
    """Reading it also works out how its model writes reasoning and tool calls."""

    cdef common_chat_templates_ptr raw

    def __cinit__(self, str source not None, str bos not None, str eos not None):
        self.raw = read_template(source.encode(), bos.encode(), eos.encode())

    def capabilities(self):
        return common_chat_templates_get_caps(self.raw.get()).dump()


@cython.final
cdef class Session:
    """A template applied to one request: its prompt, and the parser of its reply."""

    cdef common_chat_params raw

    def __cinit__(self, Template source not None, str request not None):
        self.raw = apply_template(source.raw.get(), request.encode())

    def describe(self, bint with_parser):
        return describe(self.raw, with_parser)

    def parse(self, str text not None, bint complete):
        return parse_reply(self.raw, text.encode(), complete)
